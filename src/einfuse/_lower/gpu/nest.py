"""Emits the statements of one launch.

Virtual threads become the innermost loops of each stage that depends on them. A reduction keeps a total in a register
for each iteration of the spatial loops inside its first reducing one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from einfuse._base.errors import ScheduleError
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Axis, Index, is_within, product, round_up
from einfuse._expr.scalar import Expr, postorder
from einfuse._loops.ir import Barrier, Buffer, For, Function, Load, Space, Statement, Write
from einfuse._lower.gpu.across import all_reduce
from einfuse._lower.gpu.tensor_cores import tile_products
from einfuse._lower.gpu.threads import Leaf, Storages, ThreadValues, combined, innermost, looped, registers
from einfuse._lower.storage import Storage
from einfuse._lower.tiles import guarded
from einfuse._lower.values import Point
from einfuse._schedule.gpu.boxes import is_shared
from einfuse._schedule.gpu.limits import SHARED_ALIGNMENT, sums_in_place, totals_of
from einfuse._schedule.gpu.placement import Claims, Level, Placed, place
from einfuse._schedule.nest import Block, Kind, Nest
from einfuse._target.gpu import Gpu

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
    strides, size = block.strides([span.extent for span in placed.tile])
    formula = sum(((x.index - span.start) * n for x, span, n in zip(axes, placed.tile, strides, strict=True)), ZERO)
    for axis in placed.virtual:
        formula, size = formula + axis.index * size, size * axis.extent
    size = round_up(size, SHARED_ALIGNMENT // block.stage.dtype.bytes) * 2 if block.doubled else size
    space = Space.SHARED if is_shared(block) else Space.STACK
    return Storage(Buffer(block.name, block.stage.dtype, size, space), axes, formula)


class _Lowering:
    def __init__(self, nest: Nest, gpu: Gpu, threads: Sequence[Axis]) -> None:
        self.nest, self.gpu, self.threads = nest, gpu, threads

    def stage(self, placed: Placed, storages: Storages, repeats: bool) -> list[Statement]:
        if placed.block.stage.reducer is not None:
            return self._reduction(placed, storages, repeats)

        def assign(values: ThreadValues) -> list[Statement]:
            return [_stored(placed, values, values.expr(placed.block.stage.body))]

        return self._points(placed, placed.levels, self._writes(placed), assign)(storages, repeats)

    def _writes(self, placed: Placed) -> Claims:
        """Of threads that have the same point, one stores it, unless each has a copy."""
        is_private = placed.block.is_in_scratch and not is_shared(placed.block)
        idle = [] if is_private else [axis for axis in self.threads if axis not in placed.output_vars]
        return (*placed.exists, *(-axis.index for axis in idle))

    def _reduction(self, placed: Placed, storages: Storages, repeats: bool) -> list[Statement]:
        stage, first = placed.block.stage, next(place for place, level in enumerate(placed.levels) if level.reduces)
        reducer, inner, held = stage.reducer, placed.levels[first:], totals_of(placed)
        assert reducer is not None
        total, in_place = registers("total", placed, held), sums_in_place(placed)
        if in_place:
            total = ThreadValues(Point({}), storages).place(storages[stage.name], placed.point[: stage.rank])
        spatial = [
            replace(x, guests=(), kind=Kind.UNROLL if x.kind is Kind.SERIAL else x.kind) for x in inner if not x.reduces
        ]

        def update(values: ThreadValues) -> list[Statement]:
            return [Write(values.element(total), combined(reducer, values.element(total), values.expr(stage.body)))]

        def products(storages: Storages, _: bool) -> list[Statement]:
            if not _is_padded(placed, storages):
                raise ScheduleError(
                    f"{stage.name} cannot be tensorized: whole tiles of its operands must be in scratch"
                )
            return tile_products(placed, self.threads, total, storages)

        def terms(storages: Storages, _: bool) -> list[Statement]:
            claims = placed.counts if _is_padded(placed, storages) else placed.exists + placed.counts
            return innermost(placed, _vector(inner), claims, storages, update)

        def accumulate(storages: Storages, repeats: bool) -> list[Statement]:
            statements = looped(held, [Write(total, reducer.identity(stage.dtype))])
            end = next((place for place, level in enumerate(inner) if level.name == placed.block.tensorized), None)
            statements += self._loops(placed, inner[:end], terms if end is None else products)(storages, repeats)
            if placed.across:
                statements += looped(held, all_reduce(total, reducer, placed.across, self.threads, self.gpu))
            finish = self._points(
                placed, spatial, self._writes(placed), lambda x: [_stored(placed, x, x.element(total))]
            )
            return statements if in_place else statements + finish(storages, repeats)

        return self._loops(placed, placed.levels[:first], accumulate)(storages, repeats)

    def _points(self, placed: Placed, levels: Levels, claims: Claims, leaf: Leaf) -> Rest:
        return self._loops(
            placed, levels, lambda storages, _: innermost(placed, _vector(levels), claims, storages, leaf)
        )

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
            return [*first, For(var, ZERO, var.extent, body, self._unrolls(placed, levels))]

        return statements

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
            staged = registers("staged", guest, [level.var for level in guest.levels if level.var])

            def half(turn: Index, storage: Storage = storage) -> Storage:
                formula = storage.formula.substitute({var: turn}) + turn % 2 * (storage.buffer.size // 2)
                return replace(storage, formula=formula)

            ahead, later = guest.moved({var: var.index + 1}), {**storages, name: half(var.index + 1)}
            first += self.stage(guest.moved({var: ZERO}), {**storages, name: half(ZERO)}, False)
            load, store = _staging(ahead, staged)
            fetch += self._points(ahead, ahead.levels, self._writes(ahead), load)(later, True)
            publish += self._points(ahead, ahead.levels, self._writes(ahead), store)(later, True)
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


def _staging(placed: Placed, staged: Load) -> tuple[Leaf, Leaf]:
    return (
        lambda values: [Write(values.element(staged), values.expr(placed.block.stage.body))],
        lambda values: [_stored(placed, values, values.element(staged))],
    )


def _vector(levels: Levels) -> Axis | None:
    return levels[-1].var if levels and levels[-1].kind is Kind.VECTOR else None


def _stored(placed: Placed, values: ThreadValues, value: Expr) -> Statement:
    position = tuple(values.index(axis.index) for axis in placed.block.stage.axes)
    return Write(values.place(values.storages[placed.block.name], position), value)


def _is_padded(placed: Placed, storages: Storages) -> bool:
    """Whether all its reads stay within scratch. Outputs that do not exist can then be computed, and not stored."""
    stage = placed.block.stage
    values = ThreadValues(Point(dict(zip(stage.all_axes, placed.point, strict=True))), storages)
    if any(index.lookups for node in postorder([stage.body]) for index in node.indices):
        return False
    for read in stage.reads:
        storage = storages[read.source.name]
        address = storage.address([values.index(index) for index in read.indices])
        if storage.buffer.space is Space.MEMORY or not is_within(address, storage.buffer.size):
            return False
    return True
