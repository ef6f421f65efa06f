"""Makes the loops of a stage, and of all that is attached to it. Unrolled loops keep a single body."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import TRUE
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, as_index, ceil_div, maximum, minimum, product
from einfuse._expr.scalar import Expr, Read, When, postorder
from einfuse._loops.ir import (
    END_TASK,
    FIRST_TASK,
    Buffer,
    Fetch,
    For,
    If,
    Lane,
    Load,
    Space,
    Statement,
    guarded,
)
from einfuse._lower.arithmetic import Arithmetic
from einfuse._lower.cpu import partition
from einfuse._lower.cpu.allocation import Allocation
from einfuse._lower.cpu.ordering import by_last_load, interleaved, with_shorter_chains
from einfuse._lower.cpu.tiles import Window, tile_loop
from einfuse._lower.cpu.unroll import Assign, Reordered, Row, Vector
from einfuse._lower.reductions import (
    TOTAL,
    accumulator,
)
from einfuse._lower.storage import Storage, Storages, element_of, power_of_two_above
from einfuse._schedule.nest import Block, Kind, Loop, Nest, Site
from einfuse._schedule.regions import Span, Spans, regions_inside, with_terms
from einfuse._schedule.tensorize import TILES_A_SIDE
from einfuse._target.cpu import Target
from einfuse._tensor.contraction import block_dots_of
from einfuse._tensor.patterns import is_long_chain

Loops = tuple[Loop, ...]
_NUMBER = Axis("accumulator", as_index(1 << 20))


class Frame(NamedTuple):
    """A position in the loops of one block."""

    block: Block
    body: Expr
    spans: Spans
    storages: Storages
    scratch_top: Index
    spills: bool = False  # vectors may spill into the padding of the block's rows
    tasks: Window = (FIRST_TASK.index, END_TASK.index)
    computes: bool = True  # False while accumulators are set or stored, which visits no attached stage
    in_registers: bool = False
    register: Index = ZERO  # the position in the expanded loops, which numbers an accumulator
    vector: Vector = Vector()

    def at(self, axis: int, span: Span) -> Frame:
        return self._replace(spans=(*self.spans[:axis], span, *self.spans[axis + 1 :]))

    @property
    def corner(self) -> dict[Var, Index]:
        return {axis: span.start for axis, span in zip(self.block.stage.all_axes, self.spans, strict=True)}


Leaf = Callable[[Frame], list[Statement]]


class LoopMaker(ABC):
    """`scratch_bytes` is the most scratch that any path through the launch takes."""

    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target, self.lanes = nest, target, target.lanes
        self.scratch_bytes, self._arithmetic = (
            ZERO,
            Arithmetic(inlines_functions=True, units=target.units, has_fma=target.has_fma),
        )
        self._cuts_left = 0
        self._deepest_site = dict.fromkeys(nest.by_name, -1)
        for site in (block.site for block in nest.blocks if block.site is not None):
            depth = nest[site.stage].position(site.loop)
            self._deepest_site[site.stage] = max(self._deepest_site[site.stage], depth)

    def block(
        self, block: Block, spans: Spans, storages: Storages, top: Index, spills: bool = False
    ) -> list[Statement]:
        frame = Frame(block, self._arithmetic.expr(block.stage.body), spans, storages, top, spills)
        outer_cuts, self._cuts_left = self._cuts_left, 2 * len(partition.conditions(frame.body))
        statements = self._if_wanted(frame, -1, self._reduction if block.stage.reducer else self._elementwise)
        self._cuts_left = outer_cuts
        return statements

    @abstractmethod
    def _reduction(self, frame: Frame) -> list[Statement]:
        """The loops of a reduction, with its accumulators."""

    def _elementwise(self, frame: Frame) -> list[Statement]:
        return self._loops(frame, frame.block.loops, lambda at: [assign_at(at, element_of(at.block.stage), at.body)])

    def _if_wanted(self, frame: Frame, position: int, body: Leaf) -> list[Statement]:
        """`body`, that of the loop at `position`. If tiles are tested there, it runs only for those wanted."""
        stage = frame.block.stage
        condition = build.marked(stage.body, "wanted")
        if condition is TRUE or position != _place_of_test(self.nest, frame.block, condition):
            return body(frame)
        found, flag = accumulator(DType.BOOL).total, Buffer("wanted", DType.BOOL, as_index(self.lanes), Space.REGISTER)
        at = frame._replace(storages={**frame.storages, TOTAL: self._registers(flag, ZERO, None)}, vector=Vector())
        counters = [
            Axis(f"{stage.name}.{x.name} tested", span.extent) for x, span in zip(stage.axes, at.spans, strict=False)
        ]
        for place, counter in enumerate(counters):
            at = at.at(place, Span.exactly(at.spans[place].start + counter.index, ONE))
        test = [assign_at(at, found, build.apply("or", found, self._arithmetic.expr(condition)))]
        for axis, counter in reversed(list(zip(stage.axes, counters, strict=True))):
            test = [For(counter, ZERO, counter.extent, test)] if axis in condition.vars else test
        return [assign_at(at, found, build.FALSE), *test, If(Load(flag, ZERO, TRUE, None, True), body(frame))]

    def _slots(self, loop: Loop) -> int:
        """The most copies of an expanded loop's body."""
        return max(-(-loop.trips.hi // self.lanes) if loop.kind is Kind.VECTOR else loop.trips.hi, 1)

    def _registers(self, buffer: Buffer, first: Index, lane: Lane | None) -> Storage:
        formula, lane = (first + _NUMBER.index) * self.lanes, lane and lane.whole
        return Storage(buffer, (_NUMBER,), formula + lane.index if lane else formula, 1, True, lane)

    def _with_scratch(self, frame: Frame, storages: Storages, top: Index) -> Frame:
        self.scratch_bytes = maximum(self.scratch_bytes, top)
        return frame._replace(storages={**frame.storages, **storages}, scratch_top=top)

    def _loops(self, frame: Frame, loops: Loops, leaf: Leaf) -> list[Statement]:
        if not loops:
            return leaf(frame)
        if (pieces := self._cut(frame, loops, leaf)) is not None:
            return pieces
        block, loop, rest = frame.block, loops[0], loops[1:]
        span, position = frame.spans[loop.axis], block.position(loop.name)
        if loop.kind is Kind.VECTOR:
            return self._vector_loop(frame, loop, leaf)

        def enter(at: Frame) -> list[Statement]:
            if not at.computes:
                return self._loops(at, rest, leaf)
            before, inside = self._guests(at, loop)
            return before + self._if_wanted(inside, position, lambda to: self._loops(to, rest, leaf))

        if loop.kind is Kind.UNROLL and (span.extent.value is not None or _holds_accumulators(frame, loop)):
            return self._ordered(frame, loops, self._unrolled(frame, loops, enter))
        window, inner_tasks, later = None, ONE, block.loops[position + 1 :]
        if loop.kind is Kind.PARALLEL:
            inner_tasks = product(other.trips for other in later if other.kind is Kind.PARALLEL)
            window = (frame.tasks[0] // inner_tasks, ceil_div(frame.tasks[1], inner_tasks))

        def tile(part: Span, number: Index) -> list[Statement]:
            at = frame.at(loop.axis, part)
            if window is not None and any(other.kind is Kind.PARALLEL for other in later):
                first, end = (task - number * inner_tasks for task in frame.tasks)
                at = at._replace(tasks=(maximum(first, 0), minimum(end, inner_tasks)))
            return enter(at)

        following, tails = next((other for other in later if other.axis == loop.axis), None), 0
        if block.uses_tiles and following in block.loops[-3:]:
            tails = 1 if block.reduces(loop) else TILES_A_SIDE
        elif following is not None and following.is_expanded:
            holds_tile = block.stage.reducer or self._deepest_site[block.name] >= position
            tails = 1 if not holds_tile else 2 if following.kind is Kind.VECTOR or block.reduces(loop) else 3
        return tile_loop(f"{block.name}.{loop.name}", span, loop.step, window, tails, tile)

    def _ordered(self, frame: Frame, loops: Loops, body: list[Statement]) -> list[Statement]:
        """The body of the expanded `loops[0]`, marked with the order in which its copies run best."""
        block, loop, reducer = frame.block, loops[0], frame.block.stage.reducer
        if not frame.computes or block.unit or block.position(loop.name) <= self._deepest_site[block.name]:
            return body
        if block_dots_of(block.stage):  # each term is a chain of dot products
            is_tile = loop.name == next((x.name for x in block.loops if x.is_expanded and not block.reduces(x)), None)
            return (
                [Reordered(body, partial(interleaved, most=self.target.registers // 2))]
                if is_tile and frame.in_registers
                else body
            )
        if reducer is None or loop.kind is Kind.VECTOR:
            return [Reordered(body, interleaved)] if is_long_chain(block.stage.body) else body
        if frame.in_registers and block.reduces(loop):
            return [Reordered(body, partial(with_shorter_chains, reducer=reducer))]
        slides = _holds_accumulators(frame, loop) and len(loops) > 1 and block.reduces(loops[1])
        return [Reordered(body, by_last_load)] if slides else body

    def _unrolled(self, frame: Frame, loops: Loops, body: Leaf) -> list[Statement]:
        """Iterations past the end of a span of unknown length repeat the last one, which changes no result."""
        loop, block = loops[0], frame.block
        span, step, axis = frame.spans[loop.axis], loop.step.hi, block.stage.all_axes[loop.axis]
        count = min(loop.trips.hi, -(-min(span.extent.hi, span.capacity.hi) // step))
        known = span.extent.value
        is_row = known and step == 1 and count <= self.lanes and len(loops) > 1 and loops[1].kind is Kind.VECTOR
        # A row is loaded whole, so no condition may rule a part of it out.
        is_row = is_row and not any(isinstance(x, When) and axis in x.args[0].vars for x in postorder([frame.body]))

        def copy(number: Index) -> list[Statement]:
            offset = number * step if known else minimum(number, maximum(span.extent - 1, 0) // step) * step
            extent = ONE if step == 1 else minimum(step, span.extent - offset)
            start = span.start + offset
            part = Span(start, extent, loop.step) if extent.value is None else Span.exactly(start, extent)
            register = (
                frame.register * self._slots(loop) + number if _holds_accumulators(frame, loop) else frame.register
            )
            row = Row(axis, number.atom) if is_row and isinstance(number.atom, Axis) else None
            return body(frame.at(loop.axis, part)._replace(register=register, vector=Vector(row=row)))

        alike = count if known is None else min(count, known // step)
        return _copies(f"{block.name}.{loop.name}", alike, count, copy)

    def _vector_loop(self, frame: Frame, loop: Loop, leaf: Leaf) -> list[Statement]:
        span, name = frame.spans[loop.axis], f"{frame.block.name}.{loop.name}"
        if span.extent.value is None and not frame.in_registers and min(loop.trips.hi, span.capacity.hi) > self.lanes:
            # With no accumulators to keep, a tail of unknown length is a loop over whole vectors and a masked one.
            single = replace(loop, trips=as_index(self.lanes))

            def vector(part: Span, _: Index) -> list[Statement]:
                return self._vector_loop(frame.at(loop.axis, part), single, leaf)

            return tile_loop(name, span, single.trips, None, 1, vector)
        count = min(loop.trips.hi, span.extent.hi, span.capacity.hi)

        def copy(number: Index) -> list[Statement]:
            first = number * self.lanes
            active = min(self.lanes, count - first.hi)
            # Accumulators across lanes outlive this tile, so they keep one width. Mixed widths make LLVM spill.
            width = power_of_two_above(min(self.lanes, loop.trips.hi if frame.block.reduces(loop) else count))
            if frame.block.stage.dtype.bits == 64 and not frame.block.reduces(loop) and 2 * active <= self.lanes:
                width = min(width, self.lanes // 2)  # that is one whole register of such elements
            if span.extent.value is None:
                active = width
            lane = Lane(width, active) if width > 1 else None
            offset = lane.index + first if lane else first
            tail = build.less(offset, span.extent) if lane else TRUE
            last = minimum(active - 1, span.extent - first - 1) if first is ZERO or tail is TRUE else None
            at = frame.at(loop.axis, Span.exactly(span.start + offset, ONE))
            register = frame.register * self._slots(loop) + number
            return leaf(at._replace(register=register, vector=Vector(lane, tail, last, frame.vector.row)))

        def vectors() -> list[Statement]:
            full = 0 if span.extent.value is None else count // self.lanes
            return self._ordered(frame, (loop,), _copies(name, full, -(-count // self.lanes), copy))

        return guarded(build.less(0, span.extent), vectors)

    def _cut(self, frame: Frame, loops: Loops, leaf: Leaf) -> list[Statement] | None:
        """The loops as pieces with one condition fewer, if that can be done here."""
        block = frame.block
        if self._cuts_left <= 0 or not frame.computes or loops[0].kind is not Kind.SERIAL:
            return None
        if block.position(loops[0].name) <= self._deepest_site[block.name]:
            return None
        may_cut = block.reduces(loops[0]) or not block.stage.reducer
        pieces = partition.cut(frame.body, block.stage.all_axes, frame.spans, loops[0].axis if may_cut else None)
        if pieces is None:
            return None
        self._cuts_left -= len(pieces) - 1
        statements: list[Statement] = []
        for piece in pieces:
            moved = piece.spans[block.stage.rank - 1] != frame.spans[block.stage.rank - 1]
            at = frame._replace(spans=piece.spans, body=piece.body, spills=frame.spills and not moved)
            statements += guarded(piece.condition, partial(self._loops, at, loops, leaf))
        return statements

    def _guests(self, frame: Frame, loop: Loop) -> tuple[list[Statement], Frame]:
        """The prefetches and stages at the top of a loop's body, and the frame in which those stages can be read."""
        hints = [hint for hint in frame.block.hints if hint.loop == loop.name]
        statements: list[Statement] = [
            Fetch(frame.storages[hint.tensor].buffer, hint.address.substitute(frame.corner)) for hint in hints
        ]
        site = Site(frame.block.name, loop.name)
        if self._deepest_site[site.stage] < 0 or not (guests := self.nest.attached(site)):
            return statements, frame
        block = frame.block
        reduces = any(map(block.reduces, block.loops[: block.position(loop.name) + 1]))
        regions = regions_inside(self.nest, site, frame.spans if reduces else with_terms(block, frame.spans))
        tiles = Allocation(self.nest, guests, regions, self.lanes, frame.scratch_top)
        inside = self._with_scratch(frame, tiles.storages, tiles.top)
        for guest in guests:
            statements += self.block(
                guest, regions[guest.name], inside.storages, tiles.top, guest.name in tiles.spilling
            )
        return statements, inside


def assign_at(frame: Frame, place: Read, value: Expr, masked: bool = False) -> Statement:
    spills = frame.spills and place.source.name == frame.block.name
    return Assign(place, value, frame.corner, frame.storages, frame.vector, spills, masked)


def _copies(name: str, alike: int, count: int, body: Callable[[Index], list[Statement]]) -> list[Statement]:
    """An unrolled loop of `count` iterations, the first of which are `alike` and so share one body."""
    if alike < 2:
        return [statement for number in range(count) for statement in body(as_index(number))]
    counter = Axis(name, as_index(alike))
    rest = [statement for number in range(alike, count) for statement in body(as_index(number))]
    return [For(counter, ZERO, counter.extent, body(counter.index), unroll=True), *rest]


def _place_of_test(nest: Nest, block: Block, condition: Expr) -> int | None:
    """The position of the loop whose tiles are tested for being wanted; -1 for the whole block."""
    outer = list(takewhile(lambda loop: not (block.reduces(loop) or loop.is_expanded), block.loops))
    places = [place for place, loop in enumerate(outer) if block.stage.axes[loop.axis] in condition.vars]
    for guest in (nest.by_name.get(source.name) for source in condition.sources):
        if guest is not None and guest.site is not None and guest.site.stage == block.name:
            places.append(block.position(guest.site.loop))
    place = max(places, default=-1)
    return place if place < len(outer) else None


def _holds_accumulators(frame: Frame, loop: Loop) -> bool:
    return frame.in_registers and not frame.block.reduces(loop)
