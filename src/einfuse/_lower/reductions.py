"""The statements of a reduction on every target, wherever its accumulators are kept.

A long float sum is taken in blocks. After each, the accumulator is added to a second one, its bank, and starts again
from the rounding error of that addition (Kahan's summation, by blocks). So the error is that of one block.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply
from einfuse._expr.index import ZERO, Axis, Index, ceil_div, minimum, product
from einfuse._expr.scalar import Expr, Op, Read
from einfuse._loops.ir import For, If, Statement, guarded
from einfuse._lower.arithmetic import fused_add
from einfuse._tensor.contraction import dots_of
from einfuse._tensor.ir import Reducer, Stage, Tensor

# The terms that one accumulator takes in a block, and in a sum that needs no blocks. 128 equal terms are off by about
# 1e-6 of their sum. A micro-kernel has no slack in which to hide the bank, so a sum of products goes further.
_SUM_LENGTHS, _PRODUCT_LENGTHS = (128, 256), (512, 1024)
_MANY_BLOCKS = 16  # in a sum longer than so many, no part goes beyond a block

TOTAL, BANK, BANKED = "the accumulator", "its bank", "their sum"  # no stage can have these names


class Accumulator(NamedTuple):
    """Reads of an accumulator, its bank, and a register for their sum. The target's storages say where each is."""

    total: Read
    bank: Read
    banked: Read


Assignment = tuple[Read, Expr]
ForEach = Callable[[Callable[[Accumulator], list[Assignment]]], list[Statement]]  # does this to every accumulator


@functools.cache
def accumulator(dtype: DType, number: int = 0) -> Accumulator:
    return Accumulator(*(Read(Tensor(name, [number + 1], dtype), (ZERO + number,)) for name in (TOTAL, BANK, BANKED)))


def combined(reducer: Reducer, total: Expr, term: Expr) -> Expr:
    return fused_add(total, term) if reducer is Reducer.SUM else reducer.combine(total, term)


def is_float_sum(stage: Stage) -> bool:
    return stage.reducer is Reducer.SUM and stage.dtype.is_float


@dataclass(frozen=True)
class SumBlocks:
    """At the sizes where the sum `is_long`, the loop at `position` runs in blocks of `trips` iterations.

    It `repeats` if a loop around it adds to the same accumulators.
    """

    position: int
    trips: int
    is_long: Expr
    repeats: bool

    @staticmethod
    def of(stage: Stage, loops: Sequence[tuple[Index, bool]], terms: int = 1) -> "SumBlocks | None":
        """`loops` has each one's factor in an accumulator's terms, and whether it is serial. The body adds `terms`."""
        term = build.unmarked(stage.body)
        multiplies = bool(dots_of(stage)) or (isinstance(term, Op) and term.name == "mul" and len(stage.reads) > 1)
        block, longest = _PRODUCT_LENGTHS if multiplies else _SUM_LENGTHS
        length = product(trips for trips, _ in loops) * terms
        if product(axis.extent for axis in stage.reduce_axes).hi > _MANY_BLOCKS * block:
            longest = block
        if not is_float_sum(stage) or length.hi <= longest:
            return None
        for position, (trips, is_serial) in reversed(list(enumerate(loops))):
            if is_serial and terms * trips.hi > block:
                repeats = any(outer.hi > 1 for outer, _ in loops[:position])
                return SumBlocks(position, max(block // terms, 1), build.less(longest, length), repeats)
            terms *= trips.hi
        return None

    def cut(self, statements: list[Statement], counter: str, for_each: ForEach) -> list[Statement]:
        """The statements of the loop at `position`, whose counter has this name, with its blocks banked."""
        bank = for_each(_bank)

        def visit(statement: Statement) -> Statement:
            match statement:
                case If(condition, body):
                    return If(condition, list(map(visit, body)))
                case For(var, _, stop, body) if var.name == counter and stop.hi > self.trips:
                    block = Axis(f"{counter} block", ceil_div(stop, self.trips))
                    first = block.index * self.trips
                    banks = guarded(apply("and", self.is_long, build.less(0, block.index)), lambda: bank)
                    terms = For(var, first, minimum(first + self.trips, stop), body)
                    return For(block, ZERO, block.extent, [*banks, terms])
            return statement

        return [*map(visit, statements), *guarded(self.is_long, lambda: bank if self.repeats else [])]


def accumulated(start: Expr, terms: list[Statement], blocks: SumBlocks | None, for_each: ForEach) -> list[Statement]:
    """`terms`, between what sets the accumulators to `start` and what leaves the whole result in them."""
    if blocks is None:
        return for_each(lambda x: [(x.total, start)]) + terms
    begin = for_each(lambda x: [(x.total, start), (x.bank, build.const(0, start.dtype))])
    settle = guarded(blocks.is_long, lambda: for_each(lambda x: [(x.total, apply("add", x.total, x.bank))]))
    return begin + terms + settle


def _bank(x: Accumulator) -> list[Assignment]:
    error = apply("sub", x.total, apply("sub", x.banked, x.bank))
    finite = build.select(apply("lt", apply("abs", error), inf), error, 0)  # an infinite sum must not turn into NaN
    return [(x.banked, apply("add", x.bank, x.total)), (x.total, finite), (x.bank, x.banked)]
