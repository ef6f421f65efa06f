"""Changes to a nest that several steps are made of."""

from collections.abc import Callable, Collection
from dataclasses import replace

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import Axis, Index, ceil_div, minimum
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source
from einfuse._schedule.nest import Block, Fusion, Loop, Nest, Site
from einfuse._tensor.ir import Stage, flatten, row_major_strides
from einfuse._tensor.kernel import handle


def members_of(block: Block, loop: str) -> tuple[Loop, ...]:
    """The running loops that a visible one stands for."""
    found, fusion = block.find(loop), block.fusion_of(loop)
    if fusion is None:
        return (found,)
    if len(fusion.pieces) > 1:
        raise ScheduleError(f"{block.name}.{loop} is cut from fused tiles, so its stage's loops must stay as they are")
    return tuple(block.loops[block.position(member)] for member in fusion.members)


def with_loops(block: Block, old: str, *new: Loop) -> Block:
    """The block with `new` in place of one visible loop."""

    def swapped(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
        return tuple(after for before in loops for after in (new if before.name == old else [before]))

    fusions = tuple(replace(fusion, pieces=swapped(fusion.pieces)) for fusion in block.fusions)
    return replace(block, loops=swapped(block.loops), fusions=fusions)


def redirected(
    nest: Nest, tensor: str, value: Callable[[tuple[Index, ...]], Expr], readers: Collection[str] | None = None
) -> Nest:
    """The nest with `value` for each read of a tensor, by all stages or by `readers`."""

    def read(source: Source, indices: tuple[Index, ...]) -> Expr:
        return value(indices) if source.name == tensor else Read(source, indices)

    mapper = Mapper({}, read)
    for reader in nest.readers(tensor):
        if readers is None or reader.name in readers:
            store = reader.store and replace(reader.store, address=mapper.index(reader.store.address))
            stage = reader.stage.with_body(mapper.expr(reader.stage.body))
            nest = nest.replacing(reader.name, replace(reader, stage=stage, store=store))
    return nest


def split_loop(nest: Nest, stage: str, name: str, factor: Index) -> Nest:
    """One visible loop as two. What is placed in it moves to the inner one."""
    if (fusion := nest[stage].fusion_of(name)) and _spans_whole_axes(nest, nest[stage], fusion):
        nest = _merge_axes(nest, nest[stage], fusion)
    block = nest[stage]
    loop = block.find(name)
    outer = Loop(name + "o", loop.axis, loop.step * factor, ceil_div(loop.trips, factor))
    inner = Loop(name + "i", loop.axis, loop.step, factor if loop.trips.value is None else minimum(factor, loop.trips))
    if any(other.name in (outer.name, inner.name) for other in block.loops + block.visible):
        raise ScheduleError(f"{stage} already has a loop with the name that a piece of {name} would get")
    hints = tuple(replace(hint, loop=inner.name) if hint.loop == name else hint for hint in block.hints)
    unrolling = (outer.name, block.unrolling[1]) if block.unrolling and block.unrolling[0] == name else block.unrolling
    split = replace(with_loops(block, name, outer, inner), hints=hints, unrolling=unrolling)
    return _moved(nest.replacing(stage, split), Site(stage, name), Site(stage, inner.name))


def _moved(nest: Nest, old: Site, new: Site) -> Nest:
    return replace(nest, blocks=tuple(replace(b, site=new) if b.site == old else b for b in nest.blocks))


def _spans_whole_axes(nest: Nest, block: Block, fusion: Fusion) -> bool:
    """Whether the fused loop could be an axis of the stage, at no cost to its region or to what refers to its axes."""
    axes = [loop.axis for loop in block.loops if loop.name in fusion.members]
    whole = sum(loop.axis in axes for loop in block.loops) == len(axes)
    in_order = axes == list(range(axes[0], axes[0] + len(axes)))
    followed = any(other.follows and other.site and other.site.stage == block.name for other in nest.blocks)
    plain = not (block.hints or block.alignments or block.unrolling or followed or (block.store and block.store.serial))
    full = block.site is None or axes[0] >= block.stage.rank
    return len(fusion.pieces) == 1 and whole and in_order and plain and full


def _merge_axes(nest: Nest, block: Block, fusion: Fusion) -> Nest:
    """`y[i, j] = f(i, j)` -> `y[p] = f(p // n, p % n)`, whose tiles may then be reordered, factored and computed in."""
    old, (fused,) = block.stage, fusion.pieces
    first, end = fused.axis, fused.axis + len(fusion.members)
    axis, parts = Axis(fused.name, fused.trips), old.all_axes[first:end]
    strides = row_major_strides([part.extent for part in parts])
    mapper = Mapper({part: axis.index // stride % part.extent for part, stride in zip(parts, strides, strict=True)})
    axes = (*old.all_axes[:first], axis, *old.all_axes[end:])
    rank = old.rank - (len(parts) - 1) * (first < old.rank)
    stage = Stage(old.name, axes[:rank], mapper.expr(old.body), axes[rank:], old.reducer, old.origins)

    def renumbered(loop: Loop) -> Loop:
        return replace(loop, axis=loop.axis - (len(parts) - 1) * (loop.axis >= end))

    kept = [fused if x.name == fusion.members[0] else x for x in block.loops if x.name not in fusion.members[1:]]
    merged = replace(
        block,
        stage=stage,
        loops=tuple(map(renumbered, kept)),
        store=block.store and replace(block.store, address=mapper.index(block.store.address)),
        fusions=tuple(replace(f, pieces=tuple(map(renumbered, f.pieces))) for f in block.fusions if f is not fusion),
    )
    nest = _moved(nest.replacing(old.name, merged), Site(old.name, fusion.members[-1]), Site(old.name, fused.name))
    if rank == old.rank:
        return nest
    source = handle(stage)
    return redirected(nest, old.name, lambda at: source[(*at[:first], flatten(at[first:end], strides), *at[end:])])
