"""Turns a nest as steps wrote it into the one that lowering reads: no fusions, no pragmas, and flat reads of memory."""

from dataclasses import replace
from functools import partial

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._schedule.edits import redirected, split_loop, with_loops
from einfuse._schedule.legality import MOST_EXPANDED_POINTS, verify_bindings
from einfuse._schedule.nest import Block, Fusion, Kind, Nest, Site
from einfuse._tensor.ir import Tensor, flatten, row_major_strides
from einfuse._tensor.kernel import Param


def realize(nest: Nest) -> Nest:
    verify_bindings(nest)
    for block in nest.blocks:
        if block.fusions:
            nest = nest.replacing(block.name, replace(nest[block.name], fusions=()))
        for fusion in block.fusions:
            nest = _mark_members(nest, block.name, fusion)
    if any(block.unrolling for block in nest.blocks):
        nest = replace(nest, blocks=tuple(_auto_unrolled(nest, block) for block in nest.blocks))
    return with_flat_reads(nest)


def with_flat_reads(nest: Nest) -> Nest:
    params = {param.name: param for param in nest.params}
    for shaped in dict.fromkeys(operand for block in nest.blocks for operand in block.stage.operands):
        if shaped.name in params and not isinstance(shaped, Param):
            nest = redirected(nest, shaped.name, partial(_flat_read, params[shaped.name], shaped))
    return nest


def _flat_read(param: Param, shaped: Tensor, indices: tuple[Index, ...]) -> Expr:
    return param[flatten(indices, row_major_strides(shaped.shape))]


def _marked(nest: Nest, stage: str, loop: str, kind: Kind) -> Nest:
    return nest.replacing(stage, with_loops(nest[stage], loop, replace(nest[stage].find(loop), kind=kind)))


def _mark_members(nest: Nest, stage: str, fusion: Fusion) -> Nest:
    """A vector or an unrolled run never goes on from one row of the last member into the next."""
    *outer, last = fusion.members
    first, innermost = fusion.pieces[0], fusion.pieces[-1]
    for piece in fusion.pieces:
        if (piece.is_expanded and piece is not innermost) or (piece.kind is Kind.PARALLEL and piece is not first):
            raise ScheduleError(
                f"{stage}.{piece.name} is cut from fused tiles: only the first such piece can be parallel, and only"
                " the last unrolled or vectorized"
            )
    if first is innermost:
        for member in outer:
            nest = _marked(nest, stage, member, Kind.UNROLL if first.kind is Kind.VECTOR else first.kind)
        return _marked(nest, stage, last, first.kind)
    if innermost.is_expanded:
        nest = _marked(split_loop(nest, stage, last, innermost.trips), stage, last + "i", innermost.kind)
        last += "o"
    for member in (*outer, last) if first.kind is Kind.PARALLEL else ():
        nest = _marked(nest, stage, member, Kind.PARALLEL)
    return nest


def _auto_unrolled(nest: Nest, block: Block) -> Block:
    """The nearest pragma around the block's inner loops decides. A vector is one step."""
    outermost, most = (block.position(block.unrolling[0]), block.unrolling[1]) if block.unrolling else (0, 0)
    for site in nest.sites_around(block) if not block.unrolling else ():
        host = nest[site.stage]
        if host.unrolling and host.position(host.unrolling[0]) <= host.position(site.loop):
            most = host.unrolling[1]
            break
    serial = [block.stage.all_axes.index(axis) for axis in block.store.serial] if block.store else []
    loops, steps, points = list(block.loops), 1, 1
    for place in reversed(range(outermost, len(loops))):
        loop = loops[place]
        steps, points = steps * (1 if loop.kind is Kind.VECTOR else loop.trips.hi), points * loop.trips.hi
        fixed = loop.trips.value is not None and loop.step.value is not None and loop.axis not in serial
        fits = 0 < steps <= most and points <= MOST_EXPANDED_POINTS
        if not (fixed and fits) or nest.attached(Site(block.name, loop.name)):
            break
        if loop.kind is Kind.SERIAL:
            loops[place] = replace(loop, kind=Kind.UNROLL)
    return replace(block, loops=tuple(loops), unrolling=None)
