"""Orders products of several operands, and chains of products, by their cost.

sum over k of (sum over j of a[i, j] * b[j, k]) * v[k]   ->   sum over j of a[i, j] * (sum over k of b[j, k] * v[k])
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

from einfuse._cost.cycles import product_cycles, round_trip_cycles
from einfuse._cost.paths import best_path
from einfuse._expr import build
from einfuse._expr.index import Axis, is_within
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read, reads_in
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.ir import Decide, Program, Reducer, Stage, Tensor, indices_of, tensor_of
from einfuse._tensor.patterns import TYPICAL_SIZE, axes_in, consumers_of, estimate

_GAIN_FOR_A_PRODUCT, _GAIN_FOR_A_CHAIN = 1.5, 4  # an order that the program spelt out changes only for a large gain
_CORNERS = (1, 1024)  # of symbolic sizes, at which a chain must not lose either
_MOST_FACTORS = 12
_CYCLES_TO_LAUNCH = 2000


@dataclass(frozen=True)
class _Step:
    """One stage: the product of `factors`, summed over all their axes but the `kept` ones.

    A factor is a number in the list that starts with the given factors, to which each step adds its result.
    """

    factors: tuple[int, ...]
    axes: tuple[Axis, ...]
    kept: tuple[Axis, ...]


def order_products(program: Program, target: AnyTarget, decide: Decide) -> Program:
    rewriter, consumers = Rewriter(program), consumers_of(program.tensors)
    results, private = {output.tensor for output in program.outputs}, set[Tensor]()

    def rule(old: Stage, stage: Stage) -> Form | None:
        if stage.reducer is not Reducer.SUM:
            return None
        chain = _Chain(stage, private)
        steps = chain.cheapest_steps()
        is_taken = steps and decide("order", chain.links, int(chain.gains_by(steps, target)), (0, 1))
        form = chain.rebuilt(steps, rewriter) if is_taken else None
        if len(consumers[old]) == 1 and old not in results:
            private.update(map(tensor_of, reads_in(form.value)) if form else [stage])
        return form

    return rewriter.run(rule)


def _factors(value: Expr) -> list[Expr]:
    is_product = isinstance(value, Op) and value.name == "mul"
    return [factor for arg in value.args for factor in _factors(arg)] if is_product else [value]


class _Chain:
    """A sum of products, with the `private` sums among its factors multiplied out."""

    def __init__(self, stage: Stage, private: Collection[Tensor]) -> None:
        self.stage, self.links = stage, [stage]
        self.factors, self.axes = list[Expr](), list(stage.all_axes)
        pending = [(factor, stage) for factor in _factors(stage.body)]
        while pending:
            factor, reader = pending.pop(0)
            if isinstance(factor, Read) and factor.source in private and self._can_open(factor, reader, len(pending)):
                source = factor.source
                assert isinstance(source, Stage)
                over = [Axis(f"{axis.name}_{len(self.links)}", axis.extent) for axis in source.reduce_axes]
                mapper = Mapper(dict(zip(source.all_axes, factor.indices + indices_of(over), strict=True)))
                pending += [(mapper.expr(x), source) for x in _factors(source.body)]
                self.links.append(source)
                self.axes += over
            else:
                self.factors.append(factor)

    def _can_open(self, read: Read, reader: Stage, waiting: int) -> bool:
        is_plain = all(isinstance(index.atom, Axis) for index in read.indices)
        is_sum = isinstance(read.source, Stage) and read.source.reducer is Reducer.SUM
        uses = sum(read.source in factor.sources for factor in _factors(reader.body))
        return is_sum and is_plain and uses == 1 and len(self.factors) + waiting < _MOST_FACTORS

    def gains_by(self, steps: Sequence[_Step], target: AnyTarget) -> bool:
        stage = self.stage

        def cycles(axes: Sequence[Axis], kept: Sequence[Axis], products: int, size: int) -> float:
            points, stored = (prod(estimate(axis.extent, size) for axis in group) for group in (axes, kept))
            work = product_cycles(target, points * products / target.lanes, 0)
            return work + round_trip_cycles(target, stored * stage.dtype.bytes) + _CYCLES_TO_LAUNCH

        def gain(size: int) -> float:
            now = sum(cycles(link.all_axes, link.axes, _products_a_point(link), size) for link in self.links)
            return now / sum(cycles(step.axes, step.kept, 1, size) for step in steps)

        if len(self.links) == 1:
            return max(gain(TYPICAL_SIZE), gain(_CORNERS[1])) >= _GAIN_FOR_A_PRODUCT
        is_safe = all(gain(size) >= len(self.links) / len(steps) for size in _CORNERS)
        return is_safe and gain(TYPICAL_SIZE) >= _GAIN_FOR_A_CHAIN

    def _is_in_range_apart(self) -> bool:
        """If an axis may be empty, a factor may never have been read, and so need not have been in range."""
        return all(axis.extent.lo > 0 for axis in self.axes) or all(
            not index.lookups and is_within(index, extent)
            for read in itertools.chain(*map(reads_in, self.factors))
            for index, extent in zip(read.indices, tensor_of(read).shape, strict=True)
        )

    def cheapest_steps(self) -> list[_Step]:
        """Empty if there is no choice."""
        if len(self.factors) + len(self.links) < 4 or not self._is_in_range_apart():
            return []
        own, result, steps = list(map(axes_in, self.factors)), self.stage.axes, list[_Step]()
        idle = set(self.axes).difference(result, *own)  # terms repeat along these, and the last step counts them
        live = list(range(len(own)))

        def take(numbers: Sequence[int]) -> None:
            live[:] = [number for number in live if number not in numbers]
            used = set[Axis]().union(*(own[number] for number in numbers), () if live else idle)
            needed = set(result).union(*(own[number] for number in live))
            axes = tuple(axis for axis in self.axes if axis in used)
            steps.append(_Step(tuple(numbers), axes, tuple(axis for axis in axes if axis in needed)))
            live.append(len(own))
            own.append(set(steps[-1].kept))

        for number in list(live):
            if own[number].difference(result, *(own[other] for other in live if other != number)):
                take([number])
        for places in best_path([own[x] for x in live], result, {axis: estimate(axis.extent) for axis in self.axes}):
            take([live[place] for place in places])
        return steps

    def rebuilt(self, steps: Sequence[_Step], rewriter: Rewriter) -> Form:
        values, stage = list(self.factors), self.stage
        for step in steps:
            term = reduce(lambda a, b: build.apply("mul", a, b), (values[number] for number in step.factors))
            over, kept = [x for x in step.axes if x not in step.kept], stage.axes if step is steps[-1] else step.kept
            values.append(rewriter.define(Stage(stage.name, kept, term, over, Reducer.SUM, self.origins)))
        return Form(stage.axes, values[-1])

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(origin for link in reversed(self.links) for origin in link.origins))


def _products_a_point(stage: Stage) -> int:
    """Those that involve every axis. The others are shared within a tile."""

    def count(value: Expr) -> int:
        is_full = isinstance(value, Op) and value.name == "mul" and value.vars.issuperset(stage.all_axes)
        return 1 + sum(map(count, value.args)) if is_full else 0

    return max(count(stage.body), 1)
