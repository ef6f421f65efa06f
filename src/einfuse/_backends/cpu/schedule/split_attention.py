"""Schedules attention for a single row, whose time is that of reading the keys and the values once.

parallel batch, block of keys:     the heads that share these keys take them together, from where they lie
parallel batch, head:              merge the blocks, and finish the row
"""

from collections.abc import Sequence
from dataclasses import replace

from einfuse._backends.cpu.schedule.inner import cut_vector, fill_tile, open_tiles
from einfuse._backends.cpu.schedule.single import schedule_inside
from einfuse._backends.cpu.schedule.tiles import contraction_tile
from einfuse._backends.script import Loops, Script, address_of, even_size, extents_of, following, stride_of
from einfuse._base.limits import ALIGNMENT
from einfuse._expr.index import Size
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Prefetch, Rfactor
from einfuse._tensor.contraction import Roles, product_of
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Param

_MOST_HEADS_A_TILE = 8
_LONGEST_UNROLLED_HEAD = 256
_BYTES_AHEAD = 4096


def split_attention(carried: Stage, rows: Size, script: Script) -> None:
    """For when `rows` is 1."""
    kernel, shared, parts = script.kernel, script.kernel.shared, f"{carried.name}_blocks"
    inner = [stage.name for stage in kernel.stages if stage.name not in kernel.aligned]
    script.add(Rfactor(carried.name, carried.rank, 1, parts, shared))
    _merge(script, carried.name)

    places = [following(script.nest, parts, axis) for axis in range(shared + 1)]
    products = {name: roles for name in inner if (roles := product_of(script.stage(name)))}
    loops, apart = Loops(script, parts), list[dict[str, int]]()
    for axis, found in enumerate(places):
        is_shared = any(found.get(name) in roles.rows for name, roles in products.items())
        if not is_shared:
            loops.take(axis, Kind.PARALLEL)
            apart.append(found)
    site, column = loops.site, shared + 1
    assert site is not None
    for axis in range(shared):
        loops.take(axis)
    loops.cut(column, script.lanes(carried))
    loops.take(column + 1)
    loops.take(column, Kind.VECTOR)
    loops.finish()
    for name in reversed(inner):
        script.place(name, site, 0)
        stage, single = script.stage(name), {found.get(name) for found in apart}
        single |= {axis for axis, extent in enumerate(stage.shape) if extent is rows.index}
        extents = [1 if axis in single else n for axis, n in enumerate(extents_of(stage))]
        if name in products:
            _shared_product(script, name, products[name], extents)
        else:
            schedule_inside(script, [name], extents[: stage.rank])


def _merge(script: Script, carried: str) -> None:
    leader, shared = script.kernel.aligned[-1], script.kernel.shared
    loops = Loops(script, leader)
    for axis in range(shared):
        loops.take(axis, Kind.PARALLEL)
    site = loops.site
    assert site is not None
    for name in dict.fromkeys([leader, carried]):
        own, stage = loops if name == leader else Loops(script, name), script.stage(name)
        if name != leader:
            script.place(name, site, shared)
        for axis in range(stage.rank - 1):
            own.take(axis)
        own.cut(stage.rank - 1, script.lanes(stage))
        own.take(stage.rank)
        own.take(stage.rank - 1, Kind.VECTOR)
        own.finish()


def _shared_product(script: Script, name: str, roles: Roles, extents: Sequence[int]) -> None:
    """Its rows are heads. Vectors run along the operand as it lies, so scores are summed across their lanes."""
    stage, loops = script.stage(name), Loops(script, name)
    row, last = max(roles.rows, key=extents.__getitem__), len(extents) - 1
    if all(stride_of(address_of(read), stage.axes[roles.column]) == 1 for read in roles.panels):
        tile = contraction_tile(script, stage, replace(roles, rows=(row,)), extents)
        cut_vector(loops, tile)
        open_tiles(loops, tile)
        fill_tile(loops, tile)
        block = script.nest[name]
        loop = [x for x in block.loops if block.reduces(x) and x.kind is Kind.SERIAL][-1]
        return _prefetch(script, name, loop.name, roles, loop.step.hi * extents[roles.column])
    loops.cut(row, even_size(extents[row], _MOST_HEADS_A_TILE))
    for axis in range(stage.rank):
        if axis != row:
            loops.take(axis)
    key = loops.site
    for axis in range(stage.rank, last):
        loops.take(axis)
    is_short = stage.all_axes[last].extent.hi <= _LONGEST_UNROLLED_HEAD
    loops.cut(last, script.lanes(stage), Kind.UNROLL if is_short else Kind.SERIAL)
    loops.take(row, Kind.UNROLL)
    loops.take(last, Kind.VECTOR)
    loops.finish()
    assert key is not None
    return _prefetch(script, name, key.loop, roles, extents[last])


def _prefetch(script: Script, name: str, loop: str, roles: Roles, elements: int) -> None:
    """Each iteration reads so many. The hardware's prefetcher alone would not keep one stream at full speed."""
    for read in roles.panels:
        if isinstance(read.source, Param) and not (address := address_of(read)).lookups:
            size = read.dtype.bytes
            for offset in range(0, min(elements * size, _BYTES_AHEAD), ALIGNMENT):
                script.add(Prefetch(name, loop, read.source.name, address + (_BYTES_AHEAD + offset) // size))
