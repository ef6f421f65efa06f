"""Turns a stage's body, at one point of its loops, into a loop-IR value.

Reads become loads, `When` becomes a select over masked loads, float16 arithmetic goes through float32, and
transcendental functions become polynomials.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import TRUE, apply, cast
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, is_within, recombine
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Lookup, Op, Read
from einfuse._loops.ir import Buffer, Checked, Lane, Load, Word
from einfuse._lower import maths, vectors
from einfuse._lower.storage import Storage


@dataclass(frozen=True)
class Row:
    """The point is number `place` of `count` unrolled along `axis`, just outside the vectorized loop."""

    axis: Axis
    place: int
    count: int


@dataclass(frozen=True)
class Point:
    """The value of each axis. Of a vector's active lanes, only those where `tail` holds exist.

    `last` is the last that does, if one is sure to.
    """

    values: Mapping[Var, Index]
    lane: Lane | None = None
    tail: Expr = TRUE
    row: Row | None = None
    last: Index | None = None

    @property
    def live(self) -> Expr:
        """Which of all the lanes exist."""
        if self.lane is None:
            return TRUE
        return apply("and", self.tail, build.less(Lane(self.lane.width, self.lane.width).index, self.lane.active))


class Values(Mapper):
    """Lowers expressions at `point`. Loads and checks happen only where `guard` holds."""

    def __init__(self, point: Point, storages: Mapping[str, Storage], guard: Expr = TRUE) -> None:
        super().__init__(point.values)
        self.point, self.storages, self.guard = point, storages, guard

    def place(self, storage: Storage, indices: tuple[Index, ...], whole: bool) -> Load:
        """Where to store. If `whole`, lanes that do not exist may be written too."""
        address = recombine(self.index(storage.formula) if storage.formula.lookups else storage.address(indices))
        return Load(storage.buffer, address, TRUE if whole else self.point.tail, self.point.lane, whole)

    def read(self, node: Read) -> Expr:
        storage, lane, tail = self.storages[node.source.name], self.point.lane, self.point.tail
        buffer, address = storage.buffer, recombine(storage.address([self.index(index) for index in node.indices]))
        guard = TRUE if self.guard is TRUE or (not address.lookups and is_within(address, buffer.size)) else self.guard
        if lane is None or (lane not in address.vars and lane not in guard.vars):
            return Load(buffer, address, guard, None, False)
        stride = address.stride(lane)
        if stride is ONE:
            return self._contiguous(buffer, address, lane, guard)
        if stride is not None and guard is TRUE:
            first = address - stride * lane.index
            if (stride.lo, stride.hi) == (0, 1):
                moves = build.less(0, stride)
                run = self._contiguous(buffer, first + lane.index, lane, moves)
                return build.select(moves, run, Load(buffer, first, TRUE, None, False))
            row = self.point.row
            if row and storage.address(node.indices).stride(row.axis) is ONE and self.point.last is not None:
                return vectors.transposed(buffer, first - row.place, stride, lane, self.point.last, row.count)[
                    row.place
                ]
            if tail is TRUE and stride.value and abs(stride.value) <= vectors.LARGEST_SHUFFLED_STRIDE:
                return vectors.strided(buffer, first, stride.value, lane)
        return Load(buffer, address, apply("and", guard, tail), lane, False)

    def _contiguous(self, buffer: Buffer, address: Index, lane: Lane, guard: Expr) -> Expr:
        whole = buffer.spare > 0 and lane not in guard.vars
        return Load(buffer, address, guard if whole else apply("and", guard, self.point.tail), lane, whole)

    def when(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        sides = [
            type(self)(self.point, self.storages, apply("and", self.guard, taken)).expr(side)
            for side, taken in ((then, condition), (otherwise, apply("not", condition)))
        ]
        return build.select(condition, *sides)

    def lookup(self, atom: Lookup) -> Index:
        value, extent = self.expr(atom.value), self.index(atom.extent)
        index = build.to_index(value)
        if index is not None and is_within(index, extent):
            return index
        varies = self.point.lane in value.vars or self.point.lane in self.guard.vars
        mask = apply("and", self.guard, self.point.live) if varies else self.guard
        return Lookup(Checked(value, extent, mask), extent).index if extent is not ZERO else _always_fails(value, mask)

    def op(self, node: Op, args: list[Expr]) -> Expr:
        if node.name == "cast" and (node.dtype.is_half or args[0].dtype.is_half):
            return cast(_to_single(args[0]), node.dtype)
        if node.name == "word":
            return _word(args)
        if node.name in ("cast", "bitcast", "select"):
            return build.rebuild(node, args)
        if args[0].dtype.is_half:
            return cast(self.arithmetic(node.name, [cast(arg, DType.FLOAT32) for arg in args]), node.dtype)
        return self.arithmetic(node.name, args)

    def arithmetic(self, name: str, args: list[Expr]) -> Expr:
        result = apply(name, *args)
        if isinstance(result, Op) and result.name == name and name in maths.INLINE and result.dtype is DType.FLOAT32:
            return maths.INLINE[name](*result.args)
        return result


def _word(parts: list[Expr]) -> Expr:
    """One load, if they are neighbours in memory."""
    if isinstance(first := parts[0], Load):
        run = [Load(first.buffer, first.indices[0] + place, TRUE, None, False) for place in range(len(parts))]
        if parts == run:
            return Word(first.buffer, first.indices[0])
    bits = 32 // len(parts)
    fields = [apply("and", cast(part, DType.INT32), (1 << bits) - 1) for part in parts]
    return functools.reduce(functools.partial(apply, "or"), (apply("shl", x, bits * at) for at, x in enumerate(fields)))


def _always_fails(value: Expr, mask: Expr) -> Index:
    """An empty axis has no index. Claiming a range keeps the simplifier from dropping the check."""
    return Lookup(Checked(value, ZERO, mask), ONE + 1).index


def _to_single(value: Expr) -> Expr:
    """To float32. A float64 is rounded to odd, so that rounding it again to float16 is as if done once."""
    single = cast(value, DType.FLOAT32)
    if value.dtype is not DType.FLOAT64:
        return single
    back, bits = apply("abs", cast(single, DType.FLOAT64)), build.bitcast(single, DType.INT32)
    exact = apply("abs", value)
    truncated = apply("sub", bits, cast(apply("lt", exact, back), DType.INT32))
    return build.bitcast(apply("or", truncated, cast(apply("ne", exact, back), DType.INT32)), DType.FLOAT32)
