"""Makes the loops of one root stage, and of all that is attached to it. Unrolled loops keep a single body.

A reduction keeps its accumulators in registers across the innermost run of loops whose spatial members are all unrolled
or vectorized. If reduction loops lie outside that run too, partial results are carried in the stage's storage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from math import prod
from typing import NamedTuple

from einfuse._base.dtypes import DType
from einfuse._base.limits import ALIGNMENT
from einfuse._expr import build
from einfuse._expr.build import TRUE
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, as_index, ceil_div, maximum, minimum, product, round_up
from einfuse._expr.scalar import Expr, Read, When, postorder
from einfuse._loops.ir import (
    END_TASK,
    FIRST_TASK,
    Buffer,
    Fetch,
    Flushing,
    For,
    Function,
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
from einfuse._lower.cpu.row_pairs import in_row_pairs
from einfuse._lower.cpu.subnormals import flushes
from einfuse._lower.cpu.tile_registers import TileRegisters
from einfuse._lower.cpu.tiles import Window, tile_loop
from einfuse._lower.cpu.unroll import Assign, Reordered, Row, Vector, unroll
from einfuse._lower.cpu.vectors import across_lanes
from einfuse._lower.reductions import (
    BANK,
    BANKED,
    TOTAL,
    Accumulator,
    Assignment,
    ForEach,
    SumBlocks,
    accumulated,
    accumulator,
    combined,
    is_float_sum,
)
from einfuse._lower.storage import Storage, Storages, element_of, power_of_two_above, scratch_tile
from einfuse._schedule.nest import Block, Kind, Loop, Nest, Site
from einfuse._schedule.regions import Span, Spans, regions_inside, whole, with_terms
from einfuse._schedule.tensorize import TILES_A_SIDE
from einfuse._target.cpu import Target
from einfuse._tensor.contraction import block_dots_of
from einfuse._tensor.ir import Reducer, Tensor
from einfuse._tensor.patterns import is_long_chain

Loops = tuple[Loop, ...]
_NUMBER = Axis("accumulator", as_index(1 << 20))
_MOST_BANKS_IN_REGISTERS = 4
_MOST_TERMS_ONTO_A_CARRY = 16  # a longer run of a float sum starts from zero, which rounds less


class _Frame(NamedTuple):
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

    def at(self, axis: int, span: Span) -> _Frame:
        return self._replace(spans=(*self.spans[:axis], span, *self.spans[axis + 1 :]))

    @property
    def corner(self) -> dict[Var, Index]:
        return {axis: span.start for axis, span in zip(self.block.stage.all_axes, self.spans, strict=True)}


Leaf = Callable[[_Frame], list[Statement]]


def lower_for_cpu(target: Target, nest: Nest, root: Block, storages: Storages) -> Function:
    lowering = _Lowering(nest, target)
    body = unroll(lowering.block(root, whole(root), storages, ZERO), target)
    tasks = product(loop.trips for loop in root.loops if loop.kind is Kind.PARALLEL)
    return Function((), (), body, tasks, lowering.scratch_bytes)


class _Lowering:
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
        frame = _Frame(block, self._arithmetic.expr(block.stage.body), spans, storages, top, spills)
        outer_cuts, self._cuts_left = self._cuts_left, 2 * len(partition.conditions(frame.body))
        statements = self._if_wanted(frame, -1, self._reduction if block.stage.reducer else self._elementwise)
        self._cuts_left = outer_cuts
        return statements

    def _elementwise(self, frame: _Frame) -> list[Statement]:
        return self._loops(frame, frame.block.loops, lambda at: [_assign(at, element_of(at.block.stage), at.body)])

    def _if_wanted(self, frame: _Frame, position: int, body: Leaf) -> list[Statement]:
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
        test = [_assign(at, found, build.apply("or", found, self._arithmetic.expr(condition)))]
        for axis, counter in reversed(list(zip(stage.axes, counters, strict=True))):
            test = [For(counter, ZERO, counter.extent, test)] if axis in condition.vars else test
        return [_assign(at, found, build.FALSE), *test, If(Load(flag, ZERO, TRUE, None, True), body(frame))]

    def _flushed(self, frame: _Frame, statements: list[Statement]) -> list[Statement]:
        is_flushed = self.target.is_x86 and flushes(frame.block.stage, frame.spans)
        return [Flushing(statements)] if is_flushed and statements else statements

    def _reduction(self, frame: _Frame) -> list[Statement]:
        block, loops = frame.block, frame.block.loops
        inner = len(loops)
        while inner and (block.reduces(loops[inner - 1]) or loops[inner - 1].is_expanded):
            inner -= 1
        while inner < len(loops) and not block.reduces(loops[inner]):
            inner += 1
        first = next(place for place, loop in enumerate(loops) if block.reduces(loop))
        deepest = self._deepest_site[block.name]
        if block.uses_tiles:  # their registers hold one tile, and another stage might use them too
            inner = max(deepest, *(place for place, loop in enumerate(loops[:-2]) if not block.reduces(loop)), -1) + 1

        def tile(at: _Frame) -> list[Statement]:
            if block.uses_tiles:
                return self._in_tile_registers(at, loops[inner:], carries=first < inner)
            statements = self._in_registers(at, loops[inner:], carries=first < inner)
            return self._flushed(at, statements) if 0 <= deepest < inner else statements

        def terms(at: _Frame) -> list[Statement]:
            at = at._replace(spans=with_terms(block, at.spans))
            return self._carried(at, loops[first:inner], loops[inner:], tile) if first < inner else tile(at)

        statements = self._loops(frame, loops[:first], terms)
        return self._flushed(frame, statements) if deepest < 0 else statements

    def _carried(self, frame: _Frame, loops: Loops, inner: Loops, tile: Leaf) -> list[Statement]:
        """The stage's own elements are the accumulators of `loops`, to which `tile` adds."""
        block, stage = frame.block, frame.block.stage
        assert stage.reducer is not None
        terms = _terms(block, inner) if _resumes(block, inner) else 1
        blocks, own = SumBlocks.of(stage, _lengths(block, loops), terms), element_of(stage)
        bank = Read(Tensor(f"the bank of {stage.name}", stage.shape, stage.dtype), own.indices)
        places = Accumulator(own, bank, accumulator(stage.dtype).banked)
        register = Buffer("banked", stage.dtype, as_index(self.lanes), Space.REGISTER)
        if blocks is not None:
            storage, top = scratch_tile(block, frame.spans, self.lanes, frame.scratch_top)
            frame = self._with_scratch(frame, {bank.source.name: storage}, top)

        def for_each(at: _Frame, loops: Loops) -> ForEach:
            def leaf(assignments: list[Assignment], to: _Frame) -> list[Statement]:
                to = to._replace(storages={**to.storages, BANKED: self._registers(register, ZERO, to.vector.lane)})
                return [_assign(to, *assignment) for assignment in assignments]

            spatial = tuple(loop for loop in (*loops, *inner) if not block.reduces(loop))
            return lambda step: self._loops(at._replace(computes=False), spatial, partial(leaf, step(places)))

        work = self._summed(frame, loops, tile, blocks, for_each)
        return accumulated(stage.reducer.identity(stage.dtype), work, blocks, for_each(frame, loops))

    def _in_registers(self, frame: _Frame, loops: Loops, carries: bool) -> list[Statement]:
        block, stage, reducer = frame.block, frame.block.stage, frame.block.stage.reducer
        assert reducer is not None
        identity, own, resumes = reducer.identity(stage.dtype), element_of(stage), carries and _resumes(block, loops)
        spatial = tuple(loop for loop in loops if not block.reduces(loop))
        across, parts, lane = _is_across(block, loops), 1, None
        if across:  # each result has several vectors of accumulators, whose shape no tail may change
            parts, width = self._slots(loops[-1]), power_of_two_above(min(self.lanes, loops[-1].trips.hi))
            lane = Lane(width, width) if width > 1 else None
        count = prod(map(self._slots, spatial)) * parts
        size, blocks = as_index(count * self.lanes), SumBlocks.of(stage, _lengths(block, loops))
        names = (TOTAL,) if blocks is None else (TOTAL, BANK, BANKED)
        buffers = {name: Buffer(name, stage.dtype, size, Space.REGISTER) for name in names}
        if blocks is not None and count > _MOST_BANKS_IN_REGISTERS:
            buffers[BANK] = Buffer(BANK, stage.dtype, size, Space.SCRATCH, offset=frame.scratch_top)
            frame = self._with_scratch(frame, {}, frame.scratch_top + round_up(size * stage.dtype.bytes, ALIGNMENT))

        summed = Read(Tensor("the carried result", [1], stage.dtype), (ZERO,))
        results = Buffer(summed.source.name, stage.dtype, size, Space.REGISTER)

        def holding(at: _Frame, register: Index) -> _Frame:
            held = {name: self._registers(x, register, lane or at.vector.lane) for name, x in buffers.items()}
            held[summed.source.name] = self._registers(results, register, at.vector.lane)
            return at._replace(storages={**at.storages, **held})

        def each_result(at: _Frame, loops: Loops, assignments: list[Assignment]) -> list[Statement]:
            def leaf(to: _Frame) -> list[Statement]:
                to = holding(to, to.register * parts)
                return [_assign(to, *assignment) for assignment in assignments]

            return self._loops(at._replace(computes=False), tuple(x for x in loops if not block.reduces(x)), leaf)

        accumulators = [accumulator(stage.dtype, part) for part in range(parts)]

        def for_each(at: _Frame, loops: Loops) -> ForEach:
            return lambda step: each_result(at, loops, [line for x in accumulators for line in step(x)])

        def update(at: _Frame) -> list[Statement]:
            if at.body is identity:
                return []
            total = accumulators[0].total

            def assign(value: Expr) -> list[Statement]:
                return [_assign(holding(at, at.register), total, value, masked=across)]

            if reducer is not Reducer.SCALED_SUM:
                return assign(combined(reducer, total, at.body))
            # Combining takes an exponential, which a first term does without. Often it is the only one.
            is_later = TRUE if across else build.less(0, sum((span.start for span in at.spans[stage.rank :]), ZERO))
            later = guarded(is_later, lambda: assign(self._arithmetic.expr(reducer.combine(total, at.body))))
            return later + guarded(build.apply("not", is_later), lambda: assign(at.body))

        def statements() -> list[Statement]:
            inside = frame._replace(in_registers=True, register=ZERO)
            work = self._summed(inside, loops, update, blocks, for_each)
            result = across_lanes(reducer, [x.total for x in accumulators], lane)
            finish = each_result(inside, loops, [(own, summed if carries > resumes else result)])
            if carries > resumes:  # a last row may be repeated, so all are added up before any is stored
                finish[:0] = each_result(inside, loops, [(summed, self._arithmetic.expr(reducer.combine(own, result)))])
            whole = accumulated(own if resumes else identity, work, blocks, for_each(inside, loops))
            if block.unit is not None:
                rows, vectors = map(self._slots, loops[-2:])
                whole = [Reordered(whole, partial(in_row_pairs, unit=block.unit, rows=rows, vectors=vectors))]
            return whole + finish

        return guarded(build.all_of(build.less(0, frame.spans[loop.axis].extent) for loop in spatial), statements)

    def _in_tile_registers(self, frame: _Frame, loops: Loops, carries: bool) -> list[Statement]:
        """The totals go straight to the stage's scratch if they can, and else through memory of their own."""
        block, stage, own = frame.block, frame.block.stage, element_of(frame.block.stage)
        *steps, _, row, column = loops
        tiles, blocks = (
            TileRegisters(block, frame.spans, frame.scratch_top),
            SumBlocks.of(stage, _lengths(block, steps)),
        )
        is_direct = frame.storages[block.name].holds_tiles and not carries
        places = Accumulator(
            *(Read(Tensor(name, stage.shape, stage.dtype), own.indices) for name in (TOTAL, BANK, BANKED))
        )
        memory = {TOTAL: frame.storages[block.name] if is_direct else tiles.scratch(TOTAL)}
        memory |= {name: tiles.scratch(name) for name in (BANK, BANKED) if blocks}
        frame = self._with_scratch(frame, memory, tiles.top)._replace(in_registers=False)

        def each_result(*assignments: Assignment) -> list[Statement]:
            spatial, at = (replace(row, kind=Kind.SERIAL), column), frame._replace(computes=False)
            return self._loops(at, spatial, lambda to: [_assign(to, *assignment) for assignment in assignments])

        def for_each(step: Callable[[Accumulator], list[Assignment]]) -> list[Statement]:
            return [*store, *each_result(*step(places)), *tiles.move_totals(memory[TOTAL], stores=False)]

        def statements() -> list[Statement]:
            work = self._summed(
                frame, tuple(steps), lambda at: tiles.products(at.spans, at.storages), blocks, lambda *_: for_each
            )
            if blocks is not None:
                work = guarded(blocks.is_long, lambda: each_result((places.bank, build.const(0, stage.dtype)))) + work
                work += guarded(
                    blocks.is_long, lambda: for_each(lambda x: [(x.total, build.apply("add", x.total, x.bank))])
                )
            result = build.apply("add", own, places.total) if carries else places.total
            return tiles.clear() + work + store + ([] if is_direct else each_result((own, result)))

        store = tiles.move_totals(memory[TOTAL], stores=True)
        return guarded(build.all_of(build.less(0, frame.spans[x.axis].extent) for x in (row, column)), statements)

    def _summed(
        self,
        frame: _Frame,
        loops: Loops,
        leaf: Leaf,
        blocks: SumBlocks | None,
        for_each: Callable[[_Frame, Loops], ForEach],
    ) -> list[Statement]:
        if blocks is None:
            return self._loops(frame, loops, leaf)
        inner = loops[blocks.position :]

        def in_blocks(at: _Frame) -> list[Statement]:
            return blocks.cut(self._loops(at, inner, leaf), f"{frame.block.name}.{inner[0].name}", for_each(at, inner))

        return self._loops(frame, loops[: blocks.position], in_blocks)

    def _slots(self, loop: Loop) -> int:
        """The most copies of an expanded loop's body."""
        return max(-(-loop.trips.hi // self.lanes) if loop.kind is Kind.VECTOR else loop.trips.hi, 1)

    def _registers(self, buffer: Buffer, first: Index, lane: Lane | None) -> Storage:
        formula, lane = (first + _NUMBER.index) * self.lanes, lane and lane.whole
        return Storage(buffer, (_NUMBER,), formula + lane.index if lane else formula, 1, True, lane)

    def _with_scratch(self, frame: _Frame, storages: Storages, top: Index) -> _Frame:
        self.scratch_bytes = maximum(self.scratch_bytes, top)
        return frame._replace(storages={**frame.storages, **storages}, scratch_top=top)

    def _loops(self, frame: _Frame, loops: Loops, leaf: Leaf) -> list[Statement]:
        if not loops:
            return leaf(frame)
        if (pieces := self._cut(frame, loops, leaf)) is not None:
            return pieces
        block, loop, rest = frame.block, loops[0], loops[1:]
        span, position = frame.spans[loop.axis], block.position(loop.name)
        if loop.kind is Kind.VECTOR:
            return self._vector_loop(frame, loop, leaf)

        def enter(at: _Frame) -> list[Statement]:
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

    def _ordered(self, frame: _Frame, loops: Loops, body: list[Statement]) -> list[Statement]:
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

    def _unrolled(self, frame: _Frame, loops: Loops, body: Leaf) -> list[Statement]:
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

    def _vector_loop(self, frame: _Frame, loop: Loop, leaf: Leaf) -> list[Statement]:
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

    def _cut(self, frame: _Frame, loops: Loops, leaf: Leaf) -> list[Statement] | None:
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

    def _guests(self, frame: _Frame, loop: Loop) -> tuple[list[Statement], _Frame]:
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


def _assign(frame: _Frame, place: Read, value: Expr, masked: bool = False) -> Statement:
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


def _holds_accumulators(frame: _Frame, loop: Loop) -> bool:
    return frame.in_registers and not frame.block.reduces(loop)


def _is_across(block: Block, loops: Loops) -> bool:
    """Whether the lanes of a vector are terms of one result."""
    return bool(loops) and loops[-1].kind is Kind.VECTOR and block.reduces(loops[-1])


def _lengths(block: Block, loops: Sequence[Loop]) -> list[tuple[Index, bool]]:
    adds = [block.reduces(loop) and loop.kind is not Kind.VECTOR for loop in loops]
    return [(x.trips, x.kind is Kind.SERIAL) if add else (ONE, False) for x, add in zip(loops, adds, strict=True)]


def _terms(block: Block, loops: Loops) -> int:
    """The most that these loops add to one accumulator."""
    return prod(trips.hi for trips, _ in _lengths(block, loops))


def _resumes(block: Block, loops: Loops) -> bool:
    """Whether the accumulators of these loops start from the carried result. If not, they are added to it."""
    is_short = not is_float_sum(block.stage) or _terms(block, loops) <= _MOST_TERMS_ONTO_A_CARRY
    return is_short and not _is_across(block, loops) and block.unit is None
