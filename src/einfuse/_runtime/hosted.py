"""Carries out a host program. It only moves arrays between plans, and never looks at more than a scalar."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._expr.index import Index, Var
from einfuse._runtime.executable import Executable, Timings
from einfuse._runtime.memory import Recycler
from einfuse._runtime.plan import Plan
from einfuse._runtime.repeat import Move
from einfuse._runtime.sizing import Shape, Sized, checked_sizes
from einfuse._runtime.steps import Block, Check, Draw, HostPlan, If, Launch, ReadSize, Repeat
from einfuse._target.gpu import Dialect, Gpu

_FIRST_CAPACITY = 64  # of the stacks of a loop that may end early
_TRIPS_A_CALL = 1 << 12  # between which an interrupt can be heard
_ALWAYS = np.ones(2, bool)


class Hosted:
    """Like an `Executable`, it may be run by any number of threads at once."""

    def __init__(self, plan: HostPlan, weights: Array) -> None:
        self.plan, self.weights = plan, weights
        self.result_names = [result.name for result in plan.results]
        self.parts = [_executable(part, weights[start:]) for part, start in zip(plan.plans, plan.starts, strict=True)]
        self.draws: dict[int, Iterator[int]] = defaultdict(itertools.count)
        self.bound = functools.lru_cache(functools.partial(checked_sizes, plan.feeds, plan.guards))

    def sized(self, shapes: Sequence[Shape]) -> Sized:
        """Checks the shapes. The arena is that of the plans whose sizes they settle, and nothing else is known yet."""
        sizes, arena = self.bound(tuple(shapes)), 0
        for part in self.parts:
            if sizes.keys() >= set(part.plan.sizes):
                own = [tuple(extent.evaluate(sizes.__getitem__) for extent in feed.shape) for feed in part.plan.feeds]
                arena += part.sized(own).arena_bytes
        return Sized(sizes, [], [], arena, 0, [], [], [])

    def run(self, feeds: list[Array], timings: Timings | None = None) -> list[Array]:
        return _Run(self, feeds).block(self.plan.main) if timings is None else Traced(self, feeds, timings).results


Runnable = Executable | Hosted


def runnable(plan: Plan | HostPlan, weights: Array) -> Runnable:
    return Hosted(plan, weights) if isinstance(plan, HostPlan) else _executable(plan, weights)


def _executable(plan: Plan, weights: Array) -> Executable:
    if not isinstance(plan.target, Gpu):
        return Executable(plan, weights)
    from einfuse._runtime.gpu.cuda import CudaExecutable
    from einfuse._runtime.gpu.opencl import OpenClExecutable

    return (CudaExecutable if plan.target.dialect is Dialect.CUDA else OpenClExecutable)(plan, weights)


def _mixed(seed: int, count: int) -> int:
    """Output `count` of the generator SplitMix64."""
    bits = (seed + (count + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


class _Run:
    def __init__(self, hosted: Hosted, feeds: list[Array]) -> None:
        self.hosted, self.arrays = hosted, dict(enumerate(feeds))
        self.sizes: dict[Var, int] = hosted.bound(tuple([feed.shape for feed in feeds])).copy()

    def value(self, index: Index) -> int:
        return index.evaluate(self.sizes.__getitem__)

    def block(self, block: Block) -> list[Array]:
        arrays = self.arrays
        for step in block.steps:
            match step:
                case Launch():
                    arrays.update(zip(step.results, self.launch(step.plan, self.feeds(step)), strict=True))
                case ReadSize():
                    array = arrays[step.register]
                    self.sizes[step.size] = array.item() if step.axis is None else array.shape[step.axis]
                case Draw():
                    arrays[step.register] = np.array(self.draw(step), np.uint64)
                case If():
                    side = step.then if self.value(step.condition) else step.otherwise
                    arrays.update(zip(step.results, self.block(side), strict=True))
                case Repeat():
                    arrays.update(zip(step.results, self.repeat(step), strict=True))
                case Check():
                    for guard in step.guards:
                        if self.value(guard.nonneg) < 0:
                            raise InputError(guard.complaint(self.sizes.__getitem__))
        return [arrays[register] for register in block.results]

    def feeds(self, step: Launch) -> list[Array]:
        return [self.arrays[x] for x in step.operands] + [np.empty((0, self.sizes[x]), bool) for x in step.sizes]

    def launch(self, plan: int, feeds: list[Array]) -> list[Array]:
        return self.hosted.parts[plan].run(feeds)

    def draw(self, step: Draw) -> int:
        return (
            random.getrandbits(64) if step.seed is None else _mixed(step.seed, next(self.hosted.draws[step.register]))
        )

    def repeat(self, step: Repeat) -> list[Array]:
        trips, states = self.value(step.trips), [self.arrays[register] for register in step.initial]
        match () if isinstance(self.hosted.plan.target, Gpu) else step.body.steps:
            case [Launch() as launch] if trips and (not step.is_conditional or states[0]):
                return self._repeat_natively(step, launch, trips, states)
        return self.repeat_by_steps(step, trips, states)

    def repeat_by_steps(self, step: Repeat, trips: int, states: list[Array]) -> list[Array]:
        rows: list[list[Array]] = []
        for trip in range(trips):
            if step.is_conditional and not states[0]:
                break
            self.arrays.update(zip((step.counter, *step.states), (np.array(trip, np.int64), *states), strict=True))
            results = self.block(step.body)
            states = results[: len(states)]
            if step.slices:
                rows.append(results[len(states) :])
        stacks = []
        for place, port in enumerate(step.slices):
            shapes = {row[place].shape for row in rows}
            if len(shapes) > 1:
                raise InputError(f"a loop must stack slices of one shape, but has {sorted(map(list, shapes))[:2]}")
            extents = (self.value(extent) if extent.vars.issubset(self.sizes) else 0 for extent in port.shape)
            stacks.append(np.stack([row[place] for row in rows]) if rows else np.empty((0, *extents), port.dtype.numpy))
        return states + stacks

    def _repeat_natively(self, step: Repeat, launch: Launch, trips: int, states: list[Array]) -> list[Array]:
        """Each state has two buffers, which take turns to be read and written. Slices go straight to their stacks."""
        counter, pairs = np.zeros((), np.int64), [np.array([state, state]) for state in states]
        self.arrays.update(zip((step.counter, *step.states), (counter, *states), strict=True))
        feeds, reads = self.feeds(launch), [Move(pair.ctypes.data, pair.nbytes // 2, 1) for pair in pairs]
        moving = dict(zip(step.states, reads, strict=True))
        moves = [moving.get(x) or Move(self.arrays[x].ctypes.data) for x in launch.operands]
        moves += [Move(0)] * len(launch.sizes) + [Move(read.address + read.stride, -read.stride, 1) for read in reads]
        flag, part = pairs[0] if step.is_conditional else _ALWAYS, self.hosted.parts[launch.plan]
        shapes = [tuple(max(self.value(extent), 0) for extent in port.shape) for port in step.slices]
        stacks: Sequence[Array] = [np.empty((0, *s), x.dtype.numpy) for s, x in zip(shapes, step.slices, strict=True)]
        done = capacity = 0
        while done < trips and flag[done % 2]:
            if done == capacity:
                capacity = min(trips, max(2 * done, _FIRST_CAPACITY)) if step.is_conditional else trips
                stacks = [_extended(stack, capacity) for stack in stacks]
            slices = [Move(x.ctypes.data, math.prod(x.shape[1:]) * x.itemsize, -1) for x in stacks]
            part.repeat(feeds, moves + slices, counter, min(capacity, done + _TRIPS_A_CALL), flag)
            done = counter.item()
        return [pair[done % 2, ...] for pair in pairs] + [stack[:done] for stack in stacks]


def _extended(stack: Array, capacity: int) -> Array:
    longer = Recycler(stack.dtype).take((capacity, *stack.shape[1:]))
    longer[: len(stack)] = stack
    return longer


class Traced(_Run):
    """A finished run, with a count of the launches at each set of shapes.

    It always draws the same keys, so that runs can be compared. The clock in `timings` stands still between launches.
    """

    def __init__(self, hosted: Hosted, feeds: list[Array], timings: Timings) -> None:
        super().__init__(hosted, feeds)
        self.launches: Counter[tuple[int, tuple[Shape, ...]]] = Counter()
        self._timings, self._clock = timings, 0
        self.results = self.block(hosted.plan.main)

    def launch(self, plan: int, feeds: list[Array]) -> list[Array]:
        own: Timings = []
        results = self.hosted.parts[plan].run(feeds, own)
        self.launches[plan, tuple(feed.shape for feed in feeds)] += 1
        if own:
            first, shift = self.hosted.plan.first_calls[plan], self._clock - min(start for _, start, _ in own)
            self._timings += [(first + call, start + shift, end + shift) for call, start, end in own]
            self._clock = shift + max(end for _, _, end in own)
        return results

    def draw(self, step: Draw) -> int:
        return _mixed(step.register, self.launches.total())

    def repeat(self, step: Repeat) -> list[Array]:
        return self.repeat_by_steps(step, self.value(step.trips), [self.arrays[x] for x in step.initial])
