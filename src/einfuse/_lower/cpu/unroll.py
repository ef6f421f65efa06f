"""The last pass on a CPU: copies unrolled loops, and picks the vector access for each read.

An address is worked out once for a loop's body. Most copies then only add a number to it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import TRUE, apply, cast
from einfuse._expr.index import ONE, Atom, Axis, Index, Var, as_index, is_within, recombine
from einfuse._expr.mapper import Mapper, evaluation_order
from einfuse._expr.scalar import Const, Expr, NonNeg, Op, Read
from einfuse._loops.ir import (
    Buffer,
    Deferred,
    Fetch,
    Flushing,
    For,
    If,
    Lane,
    Load,
    Rarely,
    Statement,
    TileMove,
    Word,
    Write,
)
from einfuse._lower.cpu import vectors
from einfuse._lower.storage import Storages
from einfuse._lower.values import Values
from einfuse._target.cpu import Target

Counts = dict[Var, int]  # the iteration of each unrolled loop


class Row(NamedTuple):
    """The loop of `counter` is unrolled along `axis`, just outside the vectorized one."""

    axis: Axis
    counter: Axis


class Vector(NamedTuple):
    """Of the active lanes, only those where `tail` holds exist. `last` is the last that does, if one is sure to."""

    lane: Lane | None = None
    tail: Expr = TRUE
    last: Index | None = None
    row: Row | None = None


@dataclass(frozen=True, eq=False)
class Assign(Deferred):
    """`place = value`, both over a stage's axes, which are at `point`.

    If it `spills`, lanes that do not exist may be written too. If it is `masked`, they keep their values.
    """

    place: Read
    value: Expr
    point: Mapping[Var, Index]
    storages: Storages
    vector: Vector
    spills: bool = False
    masked: bool = False
    indices: dict[Index | Read, _Shifting] = field(default_factory=dict)
    loads: dict[tuple[object, ...], Expr] = field(default_factory=dict)


@dataclass(frozen=True)
class Reordered(Deferred):
    """Once `body` is unrolled, `order` rearranges it."""

    body: list[Statement]
    order: Callable[[list[Statement]], list[Statement]]


def unroll(body: list[Statement], target: Target) -> list[Statement]:
    counts: Counts = {}
    lacks_wide_casts = target.is_x86 and "avx512dq" not in target.features

    def index(of: Index) -> Index:
        return of.substitute({var: as_index(count) for var, count in counts.items()}) if counts else of

    def visit(body: list[Statement]) -> list[Statement]:
        done: list[Statement] = []
        for statement in body:
            match statement:
                case Assign():
                    done += _Copy(statement, counts, lacks_wide_casts).writes()
                case For(var, start, stop, inner, True):
                    for counts[var] in range(start.offset, stop.offset):
                        done += visit(inner)
                    del counts[var]
                case Reordered(inner, order):
                    done += order(visit(inner))
                case For(var, start, stop, inner):
                    if inner := visit(inner):
                        done.append(For(var, index(start), index(stop), inner))
                case If(condition, inner):
                    if not condition.vars.isdisjoint(counts):
                        condition = Mapper({var: as_index(count) for var, count in counts.items()}).expr(condition)
                    if condition is not build.FALSE and (inner := visit(inner)):
                        done += inner if condition is TRUE else [If(condition, inner)]
                case Fetch(buffer, address):
                    done.append(Fetch(buffer, index(address)))
                case Flushing(inner):
                    done.append(Flushing(visit(inner)))
                case TileMove(_, place, stride):
                    moved = Load(place.buffer, index(place.indices[0]), TRUE, None, False)
                    done.append(replace(statement, place=moved, stride=index(stride)))
                case _:
                    done.append(statement)
        return done

    return visit(body)


class _Shifting:
    """An index over the counters of unrolled loops. Each in `steps` shifts it by a number; `others` need algebra."""

    def __init__(self, index: Index, counters: Collection[Var]) -> None:
        shifts = [term for term in index.terms if len(term[0]) == 1 and term[0][0] in counters]
        self.steps = [(counter, step) for counter in counters for (atom,), step in shifts if atom is counter]
        self.rest = index.without(shifts)
        self.others = [counter for counter in counters if counter in self.rest.vars]
        self._rests: dict[tuple[int, ...], Index] = {}

    def at(self, counts: Counts) -> Index:
        rest, offset = self.rest, 0
        if self.others:
            key = tuple([counts[counter] for counter in self.others])
            if key not in self._rests:
                self._rests[key] = recombine(rest.substitute(dict(zip(self.others, map(as_index, key), strict=True))))
            rest = self._rests[key]
        for counter, step in self.steps:
            offset += counts[counter] * step
        return rest + offset if offset else rest


class _Copy(Values):
    """One copy of an assignment."""

    def __init__(self, assign: Assign, counts: Counts, lacks_wide_casts: bool) -> None:
        super().__init__(assign.point, assign.storages, assign.vector.lane)
        self.assign, self.counts, self.lacks_wide_casts = assign, counts, lacks_wide_casts
        if assign.vector.tail is not TRUE:
            self.tail = self.expr(assign.vector.tail)

    def writes(self) -> list[Statement]:
        assign, storage = self.assign, self.storages[self.assign.place.source.name]
        value = self.expr(assign.value)
        if storage.holds_accumulators:
            place = self.expr(assign.place)
            assert isinstance(place, Load)
            return [Write(place, build.select(self.live, value, place) if assign.masked else value)]
        address = self._address(assign.place)
        if type(value) is Load and value.buffer is storage.buffer and value.indices[0] is address:
            return []
        lane, mask = self.lane, TRUE if assign.spills else self.tail
        if lane and isinstance(mask, NonNeg) and not address.lookups and (count := (mask.index + lane.index + 1).value):
            # The tail's length has turned out to be a number.
            short = Lane(lane.width, count)
            address, lane, mask = Mapper({lane: short.index}).index(address), short, TRUE
        return [Write(Load(storage.buffer, address, mask, lane, assign.spills), value)]

    def expr(self, root: Expr) -> Expr:
        done = self._exprs
        if root not in done:
            for node in evaluation_order(root):
                if node not in done:
                    done[node] = self._node(node)
        return done[root]

    def index(self, index: Index) -> Index:
        if index.lookups:
            return index.map_atoms(self._atom)
        if index not in self.assign.indices:
            self.assign.indices[index] = _Shifting(index.substitute(self.values), self.counts)
        return self.assign.indices[index].at(self.counts)

    def _atom(self, atom: Atom) -> Index:
        return super()._atom(atom) if atom.lookups else self.index(atom.index)

    def _address(self, read: Read) -> Index:
        shifting = self.assign.indices.get(read)
        if shifting is None:
            address = self.storages[read.source.name].address(read.indices)
            if address.lookups:
                return recombine(self.index(address))
            shifting = self.assign.indices[read] = _Shifting(recombine(address.substitute(self.values)), self.counts)
        return shifting.at(self.counts)

    def read(self, node: Read) -> Expr:
        address, loads = self._address(node), self.assign.loads
        key = node, address, self.guard, self.tail
        if key not in loads:
            loads[key] = self._load(node, address)
        return loads[key]

    def _load(self, node: Read, address: Index) -> Expr:
        storage, lane = self.storages[node.source.name], self.lane
        buffer = storage.buffer
        if storage.holds_accumulators:
            return Load(buffer, address, TRUE, storage.lane, True)
        guard = TRUE if self.guard is TRUE or (not address.lookups and is_within(address, buffer.size)) else self.guard
        if lane is None or (lane not in address.vars and lane not in guard.vars):
            return Load(buffer, address, guard, None, False)
        if address.is_contiguous_along(lane):
            return self._contiguous(buffer, address, lane, guard)
        if (stride := address.stride(lane)) is not None and guard is TRUE:
            first = address - stride * lane.index
            if (stride.lo, stride.hi) == (0, 1):
                moves = build.less(0, stride)
                run = self._contiguous(buffer, first + lane.index, lane, moves)
                return build.select(moves, run, Load(buffer, first, TRUE, None, False))
            _, _, last, row = self.assign.vector
            if row and last is not None and storage.address(node.indices).stride(row.axis) is ONE:
                place, count = self.counts[row.counter], row.counter.extent.hi
                return vectors.transposed(buffer, first - place, stride, lane, self.index(last), count)[place]
            if self.tail is TRUE and stride.value and abs(stride.value) <= vectors.LARGEST_SHUFFLED_STRIDE:
                return vectors.strided(buffer, first, stride.value, lane)
        return Load(buffer, address, apply("and", guard, self.tail), lane, False)

    def _contiguous(self, buffer: Buffer, address: Index, lane: Lane, guard: Expr) -> Expr:
        whole = buffer.spare > 0 and lane not in guard.vars
        mask = guard if whole or self.tail is TRUE else apply("and", guard, self.tail)
        return Load(buffer, address, mask, lane, whole)

    def _loaded_word(self, parts: tuple[Expr, ...]) -> Expr | None:
        """One load, if the parts are neighbours in memory, and so are the words of a vector."""
        reads = [part for part in parts if isinstance(part, Read) and part.sources == parts[0].sources]
        if len(reads) < len(parts) or self.guard is not TRUE:
            return None
        buffer, lane, (first, *others) = (
            self.storages[reads[0].source.name].buffer,
            self.lane,
            map(self._address, reads),
        )
        if any(x.terms != first.terms or x.offset != first.offset + at for at, x in enumerate(others, 1)):
            return None
        if lane is None or lane not in first.vars:
            return Word(buffer, first, TRUE, None, False)
        if first.stride(lane) is not as_index(len(parts)):
            return None
        return Word(buffer, first, TRUE if buffer.spare else self.tail, lane, buffer.spare > 0)

    def op(self, node: Op, args: list[Expr]) -> Expr:
        if node.dtype.is_float and node.name not in ("cast", "select"):
            # The body is already simplified, unless an operand has just become a constant.
            for before, after in zip(node.args, args, strict=True):
                if before is not after and type(after) is Const:
                    break
            else:
                return Op(node.name, tuple(args), node.dtype)
        if node.name == "word":
            return self._loaded_word(node.args) or _word(args)
        widens = node.name == "cast" and node.dtype is DType.INT64 and args[0].dtype is DType.FLOAT32
        if widens and self.lacks_wide_casts and self.lane in args[0].vars:
            return _by_way_of_int32(args[0])
        return super().op(node, args)


def _word(parts: list[Expr]) -> Expr:
    parts = [build.bitcast(part, DType.INT16) if part.dtype.is_half else part for part in parts]
    bits = 32 // len(parts)
    fields = [apply("and", cast(part, DType.INT32), (1 << bits) - 1) for part in parts]
    return functools.reduce(functools.partial(apply, "or"), (apply("shl", x, bits * at) for at, x in enumerate(fields)))


def _by_way_of_int32(value: Expr) -> Expr:
    """A float32 as an int64, where only the conversion to 32 bits is a vector instruction."""
    wide = Op("cast", (value,), DType.INT64)
    return Rarely(apply("le", 2.0**31, apply("abs", value)), wide, cast(cast(value, DType.INT32), DType.INT64))
