"""Emits the statements of one launch.

Virtual threads become the innermost loops of each stage that depends on them. A reduction keeps an accumulator
for each iteration of the spatial loops inside its first reducing one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from einfuse._base.errors import ScheduleError
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Axis, Index, is_within, product, round_up
from einfuse._expr.scalar import Expr, Read, postorder
from einfuse._loops.ir import Barrier, Buffer, For, Function, Space, Statement, guarded
from einfuse._lower.arithmetic import Arithmetic
from einfuse._lower.gpu.across import all_reduce
from einfuse._lower.gpu.tensor_cores import tile_products
from einfuse._lower.gpu.threads import ThreadValues, innermost, looped, private
from einfuse._lower.reductions import (
    BANK,
    BANKED,
    TOTAL,
    Accumulator,
    Assignment,
    SumBlocks,
    accumulated,
    accumulator,
    combined,
)
from einfuse._lower.storage import Storage, Storages, element_of
from einfuse._schedule.gpu.limits import SHARED_ALIGNMENT, accumulator_loops, sums_in_place
from einfuse._schedule.gpu.placement import Claims, Level, Placed, is_shared, place
from einfuse._schedule.nest import Block, Kind, Nest
from einfuse._schedule.regions import with_terms
from einfuse._target.gpu import Gpu

_MOST_BANKS_IN_REGISTERS = 16  # more would cost a processor some of its resident threads
Levels = Sequence[Level]
Rest = Callable[[Storages, bool], list[Statement]]  # given whether a serial loop encloses it


def lower_for_gpu(gpu: Gpu, nest: Nest, root: Block, storages: Storages) -> Function:
    placement = place(nest, root)
    body = _Lowering(nest, gpu, placement.threads).stage(placement.root, storages, False)
    tasks = product(axis.extent for axis in placement.grid)
    return Function((), (), body, tasks, ZERO, placement.grid, placement.threads)


def _scratch(placed: Placed) -> Storage:
    """The stage's box, once for each virtual thread. A double buffer has its second half beyond the formula."""
    block = placed.block
    # The placeholders are unbounded, because a guarded read may fall outside the stage.
    axes = tuple(Axis(f"at{place}", ONE * (1 << 62)) for place in range(block.stage.rank))
    strides, size = block.strides(placed.room)
    formula = sum(((x.index - span.start) * n for x, span, n in zip(axes, placed.tile, strides, strict=True)), ZERO)
    for axis in placed.virtual:
        formula, size = formula + axis.index * size, size * axis.extent
    size = round_up(size, SHARED_ALIGNMENT // block.stage.dtype.bytes) * 2 if block.doubled else size
    space = Space.SHARED if is_shared(block) else Space.STACK
    return Storage(Buffer(block.name, block.stage.dtype, size, space), axes, formula)


class _Lowering:
    def __init__(self, nest: Nest, gpu: Gpu, threads: Sequence[Axis]) -> None:
        self.nest, self.gpu, self.threads = nest, gpu, threads
        self._arithmetic = Arithmetic(inlines_functions=False)

    def stage(self, placed: Placed, storages: Storages, repeats: bool) -> list[Statement]:
        stage = placed.block.stage
        body = self._arithmetic.expr(stage.body)
        if stage.reducer is not None:
            return self._reduction(placed, body, storages, repeats)
        return self._assign(placed, placed.levels, element_of(stage), body)(storages, repeats)

    def _writes(self, placed: Placed) -> Claims:
        """Of threads that have the same point, one stores it, unless each has a copy."""
        is_private = placed.block.is_in_scratch and not is_shared(placed.block)
        idle = [] if is_private else [axis for axis in self.threads if axis not in placed.output_vars]
        return (*placed.exists, *(-axis.index for axis in idle))

    def _reduction(self, placed: Placed, body: Expr, storages: Storages, repeats: bool) -> list[Statement]:
        stage, first = placed.block.stage, next(place for place, level in enumerate(placed.levels) if level.reduces)
        reducer, inner, held = stage.reducer, placed.levels[first:], accumulator_loops(placed)
        assert reducer is not None
        end = next((place for place, level in enumerate(inner) if level.name == placed.block.tensorized), None)
        lengths = [(x.trips if x.reduces and x.var else ONE, x.kind is Kind.SERIAL) for x in inner[:end]]
        blocks, places, in_place = SumBlocks.of(stage, lengths), accumulator(stage.dtype), sums_in_place(placed)
        crowded = prod(axis.extent.hi for axis in held) > _MOST_BANKS_IN_REGISTERS
        own = {name: private(name, placed, held) for name in (TOTAL, BANKED)}
        own[BANK] = private(BANK, placed, held, Space.SCRATCH if crowded else Space.STACK)
        if in_place:
            storage = storages[stage.name]
            own[TOTAL] = replace(own[TOTAL], buffer=storage.buffer, formula=storage.address(placed.point[: stage.rank]))
        spatial = [
            replace(x, guests=(), kind=Kind.UNROLL if x.kind is Kind.SERIAL else x.kind) for x in inner if not x.reduces
        ]

        def for_each(axes: Sequence[Axis], step: Callable[[Accumulator], list[Assignment]]) -> list[Statement]:
            return looped(axes, [line for pair in step(places) for line in ThreadValues({}, own).assign(*pair)])

        def terms(storages: Storages, _: bool) -> list[Statement]:
            storages, is_padded = {**storages, **own}, _is_padded(placed, storages)
            if end is None:
                claims = placed.counts if is_padded else placed.exists + placed.counts
                update = combined(reducer, places.total, body)
                return innermost(placed, _vector(inner), claims, storages, lambda x: x.assign(places.total, update))
            if not is_padded:
                raise ScheduleError(
                    f"{stage.name} cannot be tensorized: whole tiles of its operands must be in scratch"
                )
            return tile_products(placed, self.threads, places.total, storages)

        def in_blocks(storages: Storages, repeats: bool) -> list[Statement]:
            assert blocks is not None
            loops = inner[blocks.position : end]
            statements = self._loops(placed, loops, terms)(storages, repeats)
            # A loop over accumulators around these keeps its counter, so only those inside it are banked.
            within = [axis for axis in held if all(axis is not x.var for x in inner[: blocks.position] if _is_loop(x))]
            return blocks.cut(statements, f"{stage.name}.{loops[0].name}", partial(for_each, within))

        def accumulate(storages: Storages, repeats: bool) -> list[Statement]:
            if blocks is None:
                work = self._loops(placed, inner[:end], terms)(storages, repeats)
            else:
                work = self._loops(placed, inner[: blocks.position], in_blocks)(storages, repeats)
            statements = accumulated(reducer.identity(stage.dtype), work, blocks, partial(for_each, held))
            if placed.across:
                total = ThreadValues({}, own).read(places.total)
                statements += looped(held, all_reduce(total, reducer, placed.across, self.threads, self.gpu))
            if not in_place:
                statements += self._assign(placed, spatial, element_of(stage), places.total)(
                    {**storages, **own}, repeats
                )
            return statements

        return self._loops(placed, placed.levels[:first], accumulate)(storages, repeats)

    def _assign(self, placed: Placed, levels: Levels, place: Read, value: Expr) -> Rest:
        def leaf(storages: Storages, _: bool) -> list[Statement]:
            return innermost(placed, _vector(levels), self._writes(placed), storages, lambda x: x.assign(place, value))

        return self._loops(placed, levels, leaf)

    def _loops(self, placed: Placed, levels: Levels, leaf: Rest) -> Rest:
        if not levels or levels[0].kind is Kind.VECTOR:
            return leaf
        level, rest = levels[0], self._loops(placed, levels[1:], leaf)
        var = None if level.kind is Kind.VIRTUAL_THREAD else level.var

        def statements(storages: Storages, repeats: bool) -> list[Statement]:
            storages = {**storages, **{x.block.name: _scratch(x) for x in level.guests if x.block.is_in_scratch}}
            if var is None:
                return self._guests(level.guests, storages, repeats) + rest(storages, repeats)
            doubled = [guest for guest in level.guests if guest.block.doubled]
            first, fetch, publish, storages = self._pipeline(doubled, var, storages)
            body = self._guests([guest for guest in level.guests if not guest.block.doubled], storages, True)
            body = fetch + body + rest(storages, True) + publish
            return [*first, For(var, *self._trips(placed, level, var), body, self._unrolls(placed, levels))]

        return statements

    def _trips(self, placed: Placed, level: Level, var: Axis) -> tuple[Index, Index]:
        """A whole reduction axis leaves out what is skippable, where all the threads of a block would agree."""
        block = placed.block
        axis = block.find(level.name).axis
        if (
            level.reduces
            and level.guests
            and placed.point[axis] is var.index
            and not any(x.block.doubled for x in level.guests)
        ):
            span = with_terms(block, placed.box)[axis]
            if (span.start + span.extent).vars.union(span.start.vars).isdisjoint([*self.threads, *placed.virtual]):
                return span.start, span.start + span.extent
        return ZERO, var.extent

    def _unrolls(self, placed: Placed, levels: Levels) -> bool:
        """The nearest pragma around the stage decides for loops that no step has marked."""
        hosts = [placed.block, *(self.nest[site.stage] for site in self.nest.sites_around(placed.block))]
        most = next((host.unrolling[1] for host in hosts if host.unrolling), 0)
        steps = prod(axis.extent.hi for axis in {*placed.virtual, *(level.var for level in levels if level.var)})
        return levels[0].kind is Kind.UNROLL or (steps <= most and not any(level.guests for level in levels))

    def _guests(self, guests: Sequence[Placed], storages: Storages, repeats: bool) -> list[Statement]:
        """A barrier precedes the first read of what other threads wrote, and in a loop also the next write."""
        statements: list[Statement] = [Barrier()] * (repeats and any(is_shared(guest.block) for guest in guests))
        pending: set[str] = set()
        for guest in guests:
            if any(x.name in pending for member in guest.family() for x in member.block.stage.operands):
                statements.append(Barrier())
                pending.clear()
            statements += self.stage(guest, storages, repeats)
            pending |= {guest.block.name} if self._crosses_threads(guest) else set()
        return statements + [Barrier()] * bool(pending)

    def _crosses_threads(self, guest: Placed) -> bool:
        block = guest.block
        if block.follows is None:
            return is_shared(block)
        readers = [x for x in self.nest.readers(block.name) if self.nest.root_of(x) is self.nest.root_of(block)]
        is_own = all(any(axis in span.start.vars for span in guest.box) for axis in self.threads)
        return bool(readers) and (not is_own or any(map(is_shared, self.nest.blocks)))

    def _pipeline(
        self, guests: Sequence[Placed], var: Axis, storages: Storages
    ) -> tuple[list[Statement], list[Statement], list[Statement], Storages]:
        """What fills the first buffers; fetches the next tiles into registers; stores those; and where to read."""
        first, fetch, publish, current = list[Statement](), list[Statement](), list[Statement](), dict(storages)
        for guest in guests:
            name, storage = guest.block.name, storages[guest.block.name]
            stage, staged = guest.block.stage, accumulator(guest.block.stage.dtype).total
            registers = private("staged", guest, [level.var for level in guest.levels if level.var])

            def half(turn: Index, storage: Storage = storage) -> Storage:
                formula = storage.formula.substitute({var: turn}) + turn % 2 * (storage.buffer.size // 2)
                return replace(storage, formula=formula)

            ahead, later = guest.moved({var: var.index + 1}), {**storages, name: half(var.index + 1), TOTAL: registers}
            first += self.stage(guest.moved({var: ZERO}), {**storages, name: half(ZERO)}, False)
            fetch += self._assign(ahead, ahead.levels, staged, self._arithmetic.expr(stage.body))(later, True)
            publish += self._assign(ahead, ahead.levels, element_of(stage), staged)(later, True)
            current[name] = half(var.index)
        if not guests:
            return [], [], [], storages
        goes_on = build.less(var.index + 1, var.extent)
        first = guarded(build.less(0, var.extent), lambda: first)
        return (
            [*first, Barrier()],
            guarded(goes_on, lambda: fetch),
            [*guarded(goes_on, lambda: publish), Barrier()],
            current,
        )


def _is_loop(level: Level) -> bool:
    """Whether it is made where it stands. Virtual threads are made innermost."""
    return level.kind is not Kind.VIRTUAL_THREAD


def _vector(levels: Levels) -> Axis | None:
    return levels[-1].var if levels and levels[-1].kind is Kind.VECTOR else None


def _is_padded(placed: Placed, storages: Storages) -> bool:
    """Whether all its reads stay within scratch. Outputs that do not exist can then be computed, and not stored."""
    stage = placed.block.stage
    values = ThreadValues(dict(zip(stage.all_axes, placed.point, strict=True)), storages)
    if any(index.lookups for node in postorder([stage.body]) for index in node.indices):
        return False
    for read in stage.reads:
        storage = storages[read.source.name]
        address = storage.address([values.index(index) for index in read.indices])
        if storage.buffer.space is Space.MEMORY or not is_within(address, storage.buffer.size):
            return False
    return True
