"""Lowers one root stage: its loops, and the accumulators of the reductions in them.

A reduction keeps its accumulators in registers across the innermost run of loops whose spatial members are all unrolled
or vectorized. If reduction loops lie outside that run too, partial results are carried in the stage's storage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from einfuse._base.limits import ALIGNMENT
from einfuse._expr import build
from einfuse._expr.build import TRUE
from einfuse._expr.index import ONE, ZERO, Index, as_index, product, round_up
from einfuse._expr.scalar import Expr, Read
from einfuse._loops.ir import (
    Buffer,
    Flushing,
    Function,
    Lane,
    Space,
    Statement,
    guarded,
)
from einfuse._lower.cpu.loops import Frame, Leaf, LoopMaker, Loops, assign_at
from einfuse._lower.cpu.row_pairs import in_row_pairs
from einfuse._lower.cpu.subnormals import flushes
from einfuse._lower.cpu.tile_registers import TileRegisters
from einfuse._lower.cpu.unroll import Reordered, unroll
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
from einfuse._lower.storage import Storages, element_of, power_of_two_above, scratch_tile
from einfuse._schedule.nest import Block, Kind, Loop, Nest
from einfuse._schedule.regions import whole, with_terms
from einfuse._target.cpu import Target
from einfuse._tensor.ir import Reducer, Tensor

_MOST_BANKS_IN_REGISTERS = 4
_MOST_TERMS_ONTO_A_CARRY = 16  # a longer run of a float sum starts from zero, which rounds less


def lower_for_cpu(target: Target, nest: Nest, root: Block, storages: Storages) -> Function:
    lowering = _Lowering(nest, target)
    body = unroll(lowering.block(root, whole(root), storages, ZERO), target)
    tasks = product(loop.trips for loop in root.loops if loop.kind is Kind.PARALLEL)
    return Function((), (), body, tasks, lowering.scratch_bytes)


class _Lowering(LoopMaker):
    def _flushed(self, frame: Frame, statements: list[Statement]) -> list[Statement]:
        is_flushed = self.target.is_x86 and flushes(frame.block.stage, frame.spans)
        return [Flushing(statements)] if is_flushed and statements else statements

    def _reduction(self, frame: Frame) -> list[Statement]:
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

        def tile(at: Frame) -> list[Statement]:
            if block.uses_tiles:
                return self._in_tile_registers(at, loops[inner:], carries=first < inner)
            statements = self._in_registers(at, loops[inner:], carries=first < inner)
            return self._flushed(at, statements) if 0 <= deepest < inner else statements

        def terms(at: Frame) -> list[Statement]:
            at = at._replace(spans=with_terms(block, at.spans))
            return self._carried(at, loops[first:inner], loops[inner:], tile) if first < inner else tile(at)

        statements = self._loops(frame, loops[:first], terms)
        return self._flushed(frame, statements) if deepest < 0 else statements

    def _carried(self, frame: Frame, loops: Loops, inner: Loops, tile: Leaf) -> list[Statement]:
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

        def for_each(at: Frame, loops: Loops) -> ForEach:
            def leaf(assignments: list[Assignment], to: Frame) -> list[Statement]:
                to = to._replace(storages={**to.storages, BANKED: self._registers(register, ZERO, to.vector.lane)})
                return [assign_at(to, *assignment) for assignment in assignments]

            spatial = tuple(loop for loop in (*loops, *inner) if not block.reduces(loop))
            return lambda step: self._loops(at._replace(computes=False), spatial, partial(leaf, step(places)))

        work = self._summed(frame, loops, tile, blocks, for_each)
        return accumulated(stage.reducer.identity(stage.dtype), work, blocks, for_each(frame, loops))

    def _in_registers(self, frame: Frame, loops: Loops, carries: bool) -> list[Statement]:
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

        def holding(at: Frame, register: Index) -> Frame:
            held = {name: self._registers(x, register, lane or at.vector.lane) for name, x in buffers.items()}
            held[summed.source.name] = self._registers(results, register, at.vector.lane)
            return at._replace(storages={**at.storages, **held})

        def each_result(at: Frame, loops: Loops, assignments: list[Assignment]) -> list[Statement]:
            def leaf(to: Frame) -> list[Statement]:
                to = holding(to, to.register * parts)
                return [assign_at(to, *assignment) for assignment in assignments]

            return self._loops(at._replace(computes=False), tuple(x for x in loops if not block.reduces(x)), leaf)

        accumulators = [accumulator(stage.dtype, part) for part in range(parts)]

        def for_each(at: Frame, loops: Loops) -> ForEach:
            return lambda step: each_result(at, loops, [line for x in accumulators for line in step(x)])

        def update(at: Frame) -> list[Statement]:
            if at.body is identity:
                return []
            total = accumulators[0].total

            def assign(value: Expr) -> list[Statement]:
                return [assign_at(holding(at, at.register), total, value, masked=across)]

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

    def _in_tile_registers(self, frame: Frame, loops: Loops, carries: bool) -> list[Statement]:
        """The accumulators go straight to the stage's scratch if they can, and else through memory of their own."""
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
            return self._loops(at, spatial, lambda to: [assign_at(to, *assignment) for assignment in assignments])

        def for_each(step: Callable[[Accumulator], list[Assignment]]) -> list[Statement]:
            return [*store, *each_result(*step(places)), *tiles.move_accumulators(memory[TOTAL], stores=False)]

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

        store = tiles.move_accumulators(memory[TOTAL], stores=True)
        return guarded(build.all_of(build.less(0, frame.spans[x.axis].extent) for x in (row, column)), statements)

    def _summed(
        self,
        frame: Frame,
        loops: Loops,
        leaf: Leaf,
        blocks: SumBlocks | None,
        for_each: Callable[[Frame, Loops], ForEach],
    ) -> list[Statement]:
        if blocks is None:
            return self._loops(frame, loops, leaf)
        inner = loops[blocks.position :]

        def in_blocks(at: Frame) -> list[Statement]:
            return blocks.cut(self._loops(at, inner, leaf), f"{frame.block.name}.{inner[0].name}", for_each(at, inner))

        return self._loops(frame, loops[: blocks.position], in_blocks)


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
