"""Walks the loops of one root stage, and of all that is attached to it, and emits their statements.

A reduction keeps its running totals in registers across the innermost run of loops whose spatial members are all
unrolled or vectorized. If reduction loops lie outside that run too, the totals are carried in the stage's storage.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from einfuse._expr import build
from einfuse._expr.build import TRUE
from einfuse._expr.index import ONE, ZERO, Index, Var, as_index, ceil_div, maximum, minimum, product
from einfuse._expr.scalar import Expr, When, postorder
from einfuse._loops.ir import END_TASK, FIRST_TASK, Buffer, Fetch, Lane, Load, Space, Statement, Write
from einfuse._lower import partition
from einfuse._lower.allocation import Allocation
from einfuse._lower.ordering import by_last_load, interleaved, with_shorter_chains
from einfuse._lower.storage import Storage, power_of_two_above
from einfuse._lower.tiles import Window, guarded, tile_loop
from einfuse._lower.values import Point, Row, Values
from einfuse._lower.vectors import across_lanes
from einfuse._schedule.nest import Block, Kind, Loop, Nest, Site
from einfuse._schedule.regions import Span, Spans, regions_inside, whole

Loops = tuple[Loop, ...]


class _Frame(NamedTuple):
    """A position in the loops of one block."""

    block: Block
    body: Expr
    spans: Spans
    storages: Mapping[str, Storage]
    scratch_top: Index
    stores_whole: bool = False  # vectors may spill into the padding of the block's rows
    tasks: Window = (FIRST_TASK.index, END_TASK.index)
    hosts: bool = True  # False while totals are set up or stored, which visits no attached stage
    in_registers: bool = False
    register: tuple[int, ...] = ()  # the position in the expanded loops, which names a total
    lane: Lane | None = None
    tail: Expr = TRUE
    row: Row | None = None
    last_lane: Index | None = None

    def at(self, axis: int, span: Span) -> _Frame:
        return self._replace(spans=(*self.spans[:axis], span, *self.spans[axis + 1 :]))

    @property
    def corner(self) -> dict[Var, Index]:
        return {axis: span.start for axis, span in zip(self.block.stage.all_axes, self.spans, strict=True)}

    def values(self) -> Values:
        return Values(Point(self.corner, self.lane, self.tail, self.row, self.last_lane), self.storages)

    def place(self) -> Load:
        indices = tuple(span.start for span in self.spans[: self.block.stage.rank])
        return self.values().place(self.storages[self.block.name], indices, self.stores_whole)


Leaf = Callable[[_Frame], list[Statement]]


class NestLowering:
    """Lowers one launch. `scratch_bytes` is the most scratch that any path through it takes."""

    def __init__(self, nest: Nest, lanes: int) -> None:
        self.nest, self.lanes = nest, lanes
        self.scratch_bytes = ZERO
        self._cuts_left = 0
        self._deepest_site = dict.fromkeys(nest.by_name, -1)
        for site in (block.site for block in nest.blocks if block.site is not None):
            depth = nest[site.stage].position(site.loop)
            self._deepest_site[site.stage] = max(self._deepest_site[site.stage], depth)

    def root(self, block: Block, storages: Mapping[str, Storage]) -> list[Statement]:
        return self._block(_Frame(block, block.stage.body, whole(block), storages, ZERO))

    def _block(self, frame: _Frame) -> list[Statement]:
        block, outer_cuts = frame.block, self._cuts_left
        self._cuts_left = 2 * partition.count_conditions(frame.body)
        statements = self._reduction(frame) if block.stage.reducer else self._loops(frame, block.loops, _assign)
        self._cuts_left = outer_cuts
        return statements

    def _reduction(self, frame: _Frame) -> list[Statement]:
        block, loops = frame.block, frame.block.loops
        inner = len(loops)
        while inner and (block.reduces(loops[inner - 1]) or loops[inner - 1].is_expanded):
            inner -= 1
        while inner < len(loops) and not block.reduces(loops[inner]):
            inner += 1
        first = next(place for place, loop in enumerate(loops) if block.reduces(loop))
        if first == inner:
            return self._loops(frame, loops[:inner], lambda at: self._accumulate(at, loops[inner:], resume=False))

        def carried(at: _Frame) -> list[Statement]:
            spatial = tuple(loop for loop in loops[first:] if not block.reduces(loop))
            clear = self._loops(at._replace(hosts=False), spatial, lambda to: [Write(to.place(), _identity(block))])
            return clear + self._loops(at, loops[first:inner], lambda to: self._accumulate(to, loops[inner:], True))

        return self._loops(frame, loops[:first], carried)

    def _accumulate(self, frame: _Frame, loops: Loops, resume: bool) -> list[Statement]:
        block, reducer = frame.block, frame.block.stage.reducer
        assert reducer is not None
        spatial = tuple(loop for loop in loops if not block.reduces(loop))
        across = bool(loops) and loops[-1].kind is Kind.VECTOR and block.reduces(loops[-1])
        totals: dict[tuple[int, ...], Load] = {}

        def total(at: _Frame) -> Load:
            if at.register not in totals:
                lane = at.lane and Lane(at.lane.width, at.lane.width)
                buffer = Buffer("total", block.stage.dtype, as_index(lane.width if lane else 1), Space.STACK)
                totals[at.register] = Load(buffer, lane.index if lane else ZERO, TRUE, lane, True)
            return totals[at.register]

        def update(at: _Frame) -> list[Statement]:
            if at.body is _identity(block):
                return []
            values = at.values()
            combined = reducer.combine(total(at), values.expr(at.body))
            return [Write(total(at), build.select(values.point.live, combined, total(at)) if across else combined)]

        def parts(at: _Frame) -> list[Load]:
            return (
                [load for register, load in totals.items() if register[:-1] == at.register] if across else [total(at)]
            )

        def begin(at: _Frame) -> list[Statement]:
            return [Write(part, at.place() if resume and not across else _identity(block)) for part in parts(at)]

        def finish(at: _Frame) -> list[Statement]:
            loads = parts(at)
            value = loads[0] if loads else _identity(block)
            if across and loads and loads[0].lane:
                value = across_lanes(reducer, loads, loads[0].lane)
            return [Write(at.place(), reducer.combine(at.place(), value) if resume and across else value)]

        def statements() -> list[Statement]:
            inside = frame._replace(in_registers=True, register=())
            work, around = self._loops(inside, loops, update), inside._replace(hosts=False)
            return self._loops(around, spatial, begin) + work + self._loops(around, spatial, finish)

        return guarded(build.all_of(build.less(0, frame.spans[loop.axis].extent) for loop in spatial), statements)

    def _loops(self, frame: _Frame, loops: Loops, leaf: Leaf) -> list[Statement]:
        pieces = self._cut(frame, loops, leaf)
        if pieces is not None:
            return pieces
        if not loops:
            return leaf(frame)
        block, loop, rest = frame.block, loops[0], loops[1:]
        span = frame.spans[loop.axis]
        if loop.kind is Kind.VECTOR:
            return self._vector_loop(frame, loop, leaf)

        def enter(at: _Frame) -> list[Statement]:
            before, inside = self._guests(at, loop) if at.hosts else ([], at)
            return before + self._loops(inside, rest, leaf)

        holds_totals = frame.in_registers and not block.reduces(loop)
        if loop.kind is Kind.UNROLL and (span.extent.value is not None or holds_totals):
            lines = [line for at in self._unrolled(frame, loop, rest) for line in enter(at)]
            if block.position(loop.name) <= self._deepest_site[block.name]:
                return lines
            if block.stage.reducer is None:
                return interleaved(frame.body, lines)
            if frame.in_registers and block.reduces(loop) and not frame.register:
                return with_shorter_chains(lines, block.stage.reducer)
            return by_last_load(lines) if holds_totals and rest and block.reduces(rest[0]) else lines
        window, inner_tasks = None, ONE
        if loop.kind is Kind.PARALLEL:
            later = block.loops[block.position(loop.name) + 1 :]
            inner_tasks = product(other.trips for other in later if other.kind is Kind.PARALLEL)
            window = (frame.tasks[0] // inner_tasks, ceil_div(frame.tasks[1], inner_tasks))

        def tile(part: Span, number: Index) -> list[Statement]:
            at = frame.at(loop.axis, part)
            if window is not None:
                first, end = (task - number * inner_tasks for task in frame.tasks)
                at = at._replace(tasks=(maximum(first, 0), minimum(end, inner_tasks)))
            return enter(at)

        following = next((x for x in block.loops[block.position(loop.name) + 1 :] if x.axis == loop.axis), None)
        tails = 0
        if following is not None and following.is_expanded:
            holds_tile = block.stage.reducer or self._deepest_site[block.name] >= block.position(loop.name)
            tails = 1 if not holds_tile else 2 if following.kind is Kind.VECTOR or block.reduces(loop) else 3
        return tile_loop(f"{block.name}.{loop.name}", span, loop.step, window, tails, tile)

    def _vector_loop(self, frame: _Frame, loop: Loop, leaf: Leaf) -> list[Statement]:
        span = frame.spans[loop.axis]
        if span.extent.value is None and not frame.in_registers and min(loop.trips.hi, span.capacity.hi) > self.lanes:
            # With no totals to keep, a tail of unknown length is a loop over whole vectors, and one masked vector.
            single = replace(loop, trips=as_index(self.lanes))

            def vector(part: Span, _: Index) -> list[Statement]:
                return self._vector_loop(frame.at(loop.axis, part), single, leaf)

            return tile_loop(f"{frame.block.name}.{loop.name}", span, single.trips, None, 1, vector)

        def vectors() -> list[Statement]:
            return interleaved(frame.body, [line for chunk in self._vectors(frame, loop) for line in leaf(chunk)])

        return guarded(build.less(0, span.extent), vectors)

    def _cut(self, frame: _Frame, loops: Loops, leaf: Leaf) -> list[Statement] | None:
        """The loops as pieces with one condition fewer, if that can be done here."""
        block = frame.block
        if self._cuts_left <= 0 or not frame.hosts or not loops or loops[0].kind is not Kind.SERIAL:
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
            at = frame._replace(spans=piece.spans, body=piece.body, stores_whole=frame.stores_whole and not moved)
            statements += guarded(piece.condition, partial(self._loops, at, loops, leaf))
        return statements

    def _unrolled(self, frame: _Frame, loop: Loop, rest: Loops) -> Iterator[_Frame]:
        """Iterations past the end of a span of unknown length repeat the last one, which changes no result."""
        span, step = frame.spans[loop.axis], loop.step.hi
        known = span.extent.value is not None
        count = min(loop.trips.hi, -(-min(span.extent.hi, span.capacity.hi) // step))
        is_row = known and step == 1 and 1 < count <= self.lanes and bool(rest) and rest[0].kind is Kind.VECTOR
        axis = frame.block.stage.all_axes[loop.axis]
        # A row is loaded whole, so no condition may rule a part of it out.
        is_row = is_row and not any(isinstance(x, When) and axis in x.args[0].vars for x in postorder([frame.body]))
        for place in range(count):
            offset = minimum(place, maximum(span.extent - 1, 0) // step) * step
            extent = ONE if step == 1 else minimum(step, span.extent - offset)
            start = span.start + offset
            part = Span(start, extent, loop.step) if extent.value is None else Span.exactly(start, extent)
            yield frame.at(loop.axis, part)._replace(
                register=frame.register if frame.block.reduces(loop) else (*frame.register, place),
                row=Row(axis, place, count) if is_row else None,
            )

    def _vectors(self, frame: _Frame, loop: Loop) -> Iterator[_Frame]:
        span = frame.spans[loop.axis]
        count = min(loop.trips.hi, span.extent.hi, span.capacity.hi)
        for chunk, first in enumerate(range(0, count, self.lanes)):
            active = min(self.lanes, count - first)
            # Totals across lanes outlive this tile, so their width must not depend on it. Mixed widths make LLVM spill.
            width = power_of_two_above(min(self.lanes, loop.trips.hi if frame.block.reduces(loop) else count))
            if span.extent.value is None:
                active = width = max(width, 2) if count > 1 or width > 1 else 1
            lane = Lane(width, active) if width > 1 else None
            offset = lane.index + first if lane else as_index(first)
            tail = build.less(offset, span.extent) if lane else TRUE
            at = frame.at(loop.axis, Span.exactly(span.start + offset, ONE))
            last = minimum(active - 1, span.extent - first - 1) if not first or tail is TRUE else None
            yield at._replace(lane=lane, tail=tail, last_lane=last, register=(*frame.register, chunk))

    def _guests(self, frame: _Frame, loop: Loop) -> tuple[list[Statement], _Frame]:
        """The prefetches and stages at the top of a loop's body, and the frame in which those stages can be read."""
        hints = [hint for hint in frame.block.hints if hint.loop == loop.name]
        statements: list[Statement] = [
            Fetch(frame.storages[hint.tensor].buffer, hint.address.substitute(frame.corner)) for hint in hints
        ]
        site = Site(frame.block.name, loop.name)
        guests = self.nest.attached(site)
        if not guests:
            return statements, frame
        regions = regions_inside(self.nest, site, frame.spans)
        tiles = Allocation(self.nest, guests, regions, self.lanes, frame.scratch_top)
        storages, self.scratch_bytes = {**frame.storages, **tiles.storages}, maximum(self.scratch_bytes, tiles.top)
        for guest in guests:
            spans, spills = regions[guest.name], guest.name in tiles.spilling
            statements += self._block(_Frame(guest, guest.stage.body, spans, storages, tiles.top, spills))
        return statements, frame._replace(storages=storages, scratch_top=tiles.top)


def _assign(frame: _Frame) -> list[Statement]:
    """Nothing needs to be stored where the value already is."""
    place, value = frame.place(), frame.values().expr(frame.body)
    in_place = isinstance(value, Load) and value.buffer is place.buffer and value.indices == place.indices
    return [] if in_place else [Write(place, value)]


def _identity(block: Block) -> Expr:
    assert block.stage.reducer is not None
    return block.stage.reducer.identity(block.stage.dtype)
