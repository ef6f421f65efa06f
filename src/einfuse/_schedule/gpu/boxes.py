"""The boxes that stages are computed over on a GPU.

A box has the same extents in every thread and iteration, so that loops around barriers agree and registers have fixed
numbers. Unlike a CPU's region it may therefore overhang its stage, and each point is guarded instead.
"""

from collections.abc import Mapping, Sequence

from einfuse._expr.index import ZERO, Atom, Axis, Binary, FloorDiv, Index, Mod, ceil_div, is_nonneg, maximum
from einfuse._schedule.nest import Block, Nest, Site
from einfuse._schedule.regions import Span, Spans, whole

Reach = tuple[Index, Index]  # the first value, and the most by which another exceeds it


def is_shared(block: Block) -> bool:
    """Whether the threads of a block hold one copy of the stage between them."""
    cooperates = any(loop.kind.is_thread and not block.reduces(loop) for loop in block.visible)
    return block.is_in_scratch and (block.scope == "shared" or cooperates)


def boxes_inside(nest: Nest, site: Site, host_spans: Spans, threads: Sequence[Axis]) -> dict[str, Spans]:
    """The box of each block within `site`. That of a shared one covers every value of `threads`."""
    boxes, everyone = {site.stage: host_spans}, {axis: Span.exactly(ZERO, axis.extent) for axis in threads}
    for block in reversed(nest.blocks):
        if not nest.is_inside(block, site):
            continue
        full = whole(block)
        if block.follows is not None:
            spatial = [full[axis] if lead is None else host_spans[lead] for axis, lead in enumerate(block.follows)]
        else:
            spatial = _needed(nest, block, boxes, everyone if is_shared(block) else {})
        boxes[block.name] = (*spatial, *full[block.stage.rank :])
    return boxes


def _needed(nest: Nest, block: Block, boxes: Mapping[str, Spans], everyone: Mapping[Axis, Span]) -> list[Span]:
    wanted: list[list[Reach | None]] = [[] for _ in block.stage.axes]
    for reader in nest.readers(block.name):
        spans = dict(zip(reader.stage.all_axes, boxes[reader.name], strict=True))
        for read in (read for read in reader.stage.reads if read.source.name == block.name):
            for found, index in zip(wanted, read.indices, strict=True):
                own = _reach(index, spans)
                starts = own and _reach(own[0], everyone)
                found.append(own and starts and (starts[0], starts[1] + own[1]))
    return [_hull(found, extent) for found, extent in zip(wanted, block.stage.shape, strict=True)]


def _hull(reaches: Sequence[Reach | None], extent: Index) -> Span:
    known = [reach for reach in reaches if reach is not None]
    if not known or len(known) < len(reaches) or any((first - known[0][0]).value is None for first, _ in known):
        return Span.exactly(ZERO, extent)
    start, length = min((first for first, _ in known), key=lambda first: first.offset), ZERO
    for first, more in known:
        length = maximum(length, first - start + more + 1)
    return Span.exactly(start, length)


def _reach(index: Index, spans: Mapping[Axis, Span]) -> Reach | None:
    """None if nothing is known but that the subscript is in range."""
    first, more = ZERO + index.offset, ZERO
    for monomial, coefficient in index.terms:
        low, spread = ZERO + coefficient, ZERO
        for atom in monomial:
            if (own := _atom_reach(atom, spans)) is None:
                return None
            if own[1] is not ZERO and spread is not ZERO:
                return None
            low, spread = low * own[0], spread * own[0] + low * own[1]
        if any(isinstance(var, Axis) for var in spread.vars) or not (is_nonneg(spread) or is_nonneg(-spread)):
            return None
        first, more = (first + low, more + spread) if is_nonneg(spread) else (first + low + spread, more - spread)
    return first, more


def _atom_reach(atom: Atom, spans: Mapping[Axis, Span]) -> Reach | None:
    if isinstance(atom, Axis) and atom in spans:
        return spans[atom].start, maximum(spans[atom].extent, 1) - 1
    if atom.lookups:
        return None
    if not isinstance(atom, Binary) or atom.vars.isdisjoint(spans):
        return atom.index, ZERO
    a, b = _reach(atom.a, spans), _reach(atom.b, spans)
    if a is None or b is None:
        return None
    if not isinstance(atom, FloorDiv | Mod) or a[1] is b[1] is ZERO:
        return atom.build(a[0], b[0]), maximum(a[1], b[1])
    if b[1] is not ZERO or any(isinstance(var, Axis) for var in b[0].vars):
        return None
    wraps = (a[0] + a[1]) // b[0] - a[0] // b[0]
    if isinstance(atom, Mod):
        return (a[0] % b[0], a[1]) if wraps is ZERO else (ZERO, maximum(b[0], 1) - 1)
    return a[0] // b[0], wraps if wraps.value is not None else ceil_div(a[1], maximum(b[0], 1))
