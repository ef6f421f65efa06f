"""Where the search gets schedules for a GPU.

A sketch is a rule of the default scheduler, with its choices left open: tile, depth, threads, lanes, vectors,
unrolling, double buffers, and one launch or several. A mutation answers one of them anew.
"""

import random
from collections.abc import Iterable, Sequence
from math import log2, prod
from typing import Any

from einfuse._backends.gpu.schedule.choose import gpu_schedules, needs_two_phases, sketch
from einfuse._backends.gpu.schedule.draft import Choices
from einfuse._schedule.gpu.limits import accumulator_loops, shared_bytes
from einfuse._schedule.gpu.placement import Placed, Placement, is_shared, place
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Step, runnable
from einfuse._search.candidates import Candidate, Space
from einfuse._search.features import COUNT
from einfuse._search.task import Task
from einfuse._target.gpu import Gpu
from einfuse._tensor.patterns import instructions

_STAGES_DESCRIBED, _CYCLES_A_LAUNCH, _CYCLES_A_BARRIER = 4, 4000, 40
_LANES = 128


class GpuRules:
    def __init__(self, task: Task, gpu: Gpu) -> None:
        self.task, self.gpu, self.space = task, gpu, _GpuSpace(task, gpu)
        self._choices: dict[tuple[Step, ...], Choices] = {}
        self._in_two_phases = needs_two_phases(task.kernel, self.gpu).value == 1
        self._asked = sketch(task.kernel, self.gpu, {}, self._in_two_phases).asked

    def default(self) -> Sequence[Step]:
        return gpu_schedules(self.task.kernel, self.gpu)[0].steps

    def draw(self, rng: random.Random) -> Sequence[Step]:
        return self._steps({key: rng.choice(options) for key, options in self._asked.items()})

    def mutate(self, parent: Candidate, rng: random.Random) -> Sequence[Step]:
        """One that came from a record is taken to have made the default choices."""
        return self._changed(self._choices.get(parent.steps, {}), rng)

    def vary(self, rng: random.Random) -> Sequence[Step]:
        return self._changed({}, rng)

    def _changed(self, choices: Choices, rng: random.Random) -> Sequence[Step]:
        keys = list(self._asked)
        picked = rng.choices(keys, [log2(len(self._asked[key])) + 0.01 for key in keys]) if keys else []
        return self._steps({**choices, **{key: rng.choice(self._asked[key]) for key in picked}})

    def _steps(self, choices: dict[tuple[str, str], Any]) -> Sequence[Step]:
        draft = sketch(self.task.kernel, self.gpu, choices, self._in_two_phases)
        self._asked |= draft.asked
        self._choices[tuple(draft.steps)] = choices
        return draft.steps


class _GpuSpace(Space):
    def __init__(self, task: Task, gpu: Gpu) -> None:
        super().__init__(task)
        self.gpu = gpu

    def candidate(self, steps: Iterable[Step]) -> Candidate:
        steps = tuple(steps)
        *_, nest = self.trace(steps)
        nest = runnable(nest, self.gpu)
        constants = {param.name for param in nest.params if param.constant}
        roots = [
            x
            for x in nest.blocks
            if x.site is None and (x.store or any(y.name not in constants for y in x.stage.operands))
        ]
        launches = [place(nest, root) for root in roots]
        described = sorted(
            (entry for launch in launches for entry in self._stage(launch.root, launch, 1)), reverse=True
        )
        total = sum(entry[0] for entry in described) + _CYCLES_A_LAUNCH * len(launches)
        overall = [
            total,
            described[0][0] / total * 100,
            max(map(shared_bytes, launches)),
            len(described),
            len(launches),
        ]
        numbers = [*overall, 0, 0, *(number for entry in described[:_STAGES_DESCRIBED] for number in entry)]
        return Candidate(
            steps, (), nest, steps, [round(log2(1 + x), 3) for x in numbers + [0] * (COUNT - len(numbers))]
        )

    def _stage(self, placed: Placed, launch: Placement, turns: int) -> list[list[float]]:
        """For it and each stage inside it: a rough count of cycles, and features. Each thread runs it `turns` times."""
        gpu, stage, value = self.gpu, placed.block.stage, self.task.value
        blocks, threads = (prod(value(axis.extent) for axis in axes) for axes in (launch.grid, launch.threads))
        inside, outer = list[list[float]](), turns
        for level in placed.levels:
            turns *= value(level.var.extent) if level.var and level.kind is not Kind.VIRTUAL_THREAD else 1
            inside += [entry for guest in level.guests for entry in self._stage(guest, launch, turns)]
        turns *= prod(axis.extent.hi for axis in placed.virtual)
        accumulators = prod(axis.extent.hi for axis in accumulator_loops(placed)) if stage.reducer else 0
        vector = placed.levels[-1].var if placed.levels and placed.levels[-1].kind is Kind.VECTOR else None
        width, barriers = vector.extent.hi if vector else 1, outer * (is_shared(placed.block) + bool(placed.across))
        each = 1 + instructions(stage.body) / 2 + 4 * len(stage.reads) / max(accumulators, width) ** 0.5
        cycles = -(-blocks // gpu.processors) * (turns * threads * each / _LANES + barriers * _CYCLES_A_BARRIER)
        across = prod(axis.extent.hi for axis in placed.across)
        features = [
            blocks,
            threads,
            launch.threads[0].extent.hi if launch.threads else 1,
            turns,
            accumulators,
            width,
            barriers,
        ]
        features += [across, placed.block.doubled, len(placed.exists), len(placed.counts), len(placed.virtual)]
        return [[cycles, *features, (placed.block.unrolling or ("", 0))[1]], *inside]
