"""Schedules stages that share their outer axes: each task takes a block of those, and runs every stage over it."""

from collections.abc import Collection, Mapping, Sequence
from math import prod

from einfuse._backends.cpu.schedule.block_sizes import BlockSizes, Extents
from einfuse._backends.cpu.schedule.inner import cut_vector, fill_tile, open_tiles
from einfuse._backends.cpu.schedule.panels import pack_panels, prefetch_panels, turn_of
from einfuse._backends.cpu.schedule.single import schedule_at
from einfuse._backends.cpu.schedule.tiles import tile_for
from einfuse._backends.script import Loops, Script, extents_of
from einfuse._expr.index import IndexLike
from einfuse._schedule.nest import Kind, Site
from einfuse._tensor.contraction import product_of


def schedule_rows(script: Script, shared: int) -> None:
    model = BlockSizes(script, shared)
    sizes, order = model.best_sizes(), sorted(range(shared), key=lambda axis: axis not in model.batch)
    schedule_blocks(script, shared, {x: model.factor(x, sizes) for x in order}, model.extents(sizes), model.batch)


def schedule_blocks(
    script: Script, shared: int, factors: Mapping[int, IndexLike], extents: Extents, batch: Collection[int] = ()
) -> None:
    """A task takes so much of each shared axis in `factors`, outermost first. Panels differ along the `batch` axes."""
    leader = script.kernel.aligned[-1]
    loops, batch_site = Loops(script, leader), None
    for axis, factor in factors.items():
        loops.cut(axis, factor, Kind.PARALLEL)
        batch_site = loops.site if axis in batch else batch_site
    site = loops.site
    assert site is not None
    for names in reversed(clusters_of(script)):
        if names[-1] != leader:
            script.place(names[-1], site, shared)
        own = loops if names[-1] == leader else Loops(script, names[-1])
        for pack in schedule_cluster(script, names, own, extents[names[-1]]):
            _place_pack(script, pack, batch_site, site)


def schedule_cluster(script: Script, names: Sequence[str], loops: Loops, extents: Sequence[int]) -> list[str]:
    """Makes the rest of the last stage's `loops`, over these extents. Returns the packs that are still to be placed."""
    tile, packs, weights = tile_for(script, names, extents), [], {}
    products = {name: roles for name in names if (roles := product_of(script.stage(name)))}
    for name, roles in products.items():
        whole = extents_of(script.stage(name))
        made = pack_panels(script, name, roles, tile, prod(whole[axis] for axis in roles.rows))
        if not roles.has_weights:
            packs += made
        elif tile.unit or extents[roles.column] < whole[roles.column]:
            weights[name] = made
    for roles in products.values():
        for axis in roles.batch if roles.has_weights else ():
            loops.take(axis)  # outside the rows, which then all use a panel while it is in the first level
    for make in (cut_vector, open_tiles) if products else (open_tiles, cut_vector):
        make(loops, tile)
    fill_tile(loops, tile, names[:-1])
    for name, made in weights.items():
        prefetch_panels(script, name, made, tile, *turn_of(script.stage(name), products[name], tile, extents))
    return packs


def _place_pack(script: Script, name: str, batch_site: Site | None, block_site: Site) -> None:
    """A panel is packed once for all the blocks of rows that use it, unless it is itself computed block by block."""
    stage = script.stage(name)
    site = block_site if any(operand.name in script.nest.by_name for operand in stage.operands) else batch_site
    schedule_at(script, name, site)


def clusters_of(script: Script) -> list[list[str]]:
    """Each stage, after the reduction that it alone finishes, if there is one: they share a register tile."""
    nest, clusters = script.nest, {}
    for block in nest.blocks:
        cluster = clusters[block.name] = [block.name]
        for core in nest.finished_by(block.name):
            if all(product_of(nest[mate].stage) and product_of(core) for mate in cluster[:-1]):
                cluster.insert(-1, clusters.pop(core.name)[0])
    return list(clusters.values())
