"""What makes a loop nest legal. The rules are on the whole nest, so that no step can spoil an earlier one."""

import math

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ONE, Axis
from einfuse._schedule.nest import Block, Kind, Nest, Site
from einfuse._schedule.regions import Span, needed, regions_inside, whole

MOST_EXPANDED_POINTS = 4096
LONGEST_VECTOR_LOOP = 128


def verify(nest: Nest) -> None:
    """Raise a `ScheduleError` with the reason, unless the nest computes what its stages define."""
    order = {block.name: place for place, block in enumerate(nest.blocks)}
    in_memory = {param.name for param in nest.params} | {x.name for x in nest.blocks if not x.is_in_scratch}
    for block in nest.blocks:
        verify_loops(block)
        if block.alignments and block.store is not None:
            raise ScheduleError(f"{block.name} is a result, whose layout is fixed; align a cache_write of it")
        if block.site is not None:
            _verify_site(nest, block, block.site, order)
        for hint in block.hints:
            if hint.tensor not in in_memory:
                raise ScheduleError(f"{block.name} cannot prefetch {hint.tensor}, which is not in memory")
    for block in nest.blocks:
        root = nest.root_of(block)
        for reader in nest.readers(block.name):
            reader_root = nest.root_of(reader)
            if block.site is not None and (block.is_in_scratch or reader_root is root):
                if reader.name != block.site.stage and not nest.is_inside(reader, block.site):
                    raise ScheduleError(f"{reader.name} reads {block.name} outside the loop that computes it")
            elif order[reader_root.name] < order[root.name]:
                raise ScheduleError(f"{reader.name} would run before {block.name}, which it reads")
        if block.follows is not None:
            _verify_follower(nest, block)


def verify_loops(block: Block) -> None:
    """The rules that concern one block's own loops."""
    serial = {block.stage.all_axes.index(axis) for axis in block.store.serial} if block.store else set()
    for place, loop in enumerate(block.loops):
        name = f"{block.name}.{loop.name}"
        if loop.kind is not Kind.SERIAL and loop.axis in serial:
            raise ScheduleError(f"{name} must stay serial: its iterations may store to the same element")
        if loop.kind is Kind.PARALLEL:
            if block.reduces(loop):
                raise ScheduleError(f"{name} is a reduction loop and cannot be parallel; use rfactor first")
            if block.site is not None or any(outer.kind is not Kind.PARALLEL for outer in block.loops[:place]):
                raise ScheduleError(f"{name} cannot be parallel: only the outermost loops of a root stage can")
        if loop.is_expanded and (loop.trips.value is None or loop.step.value is None):
            raise ScheduleError(f"{name} runs {loop.trips} times; split it by a number before you {loop.kind} it")
        if loop.kind is Kind.VECTOR:
            if loop is not block.loops[-1]:
                raise ScheduleError(f"{name} cannot be vectorized: it is not the innermost loop")
            if loop.trips.hi > LONGEST_VECTOR_LOOP:
                raise ScheduleError(f"{name} is longer than {LONGEST_VECTOR_LOOP}; split it before you vectorize it")
    if math.prod(loop.trips.hi for loop in block.loops if loop.is_expanded) > MOST_EXPANDED_POINTS:
        raise ScheduleError(f"{block.name} unrolls and vectorizes more than {MOST_EXPANDED_POINTS} points")
    in_order = [loop.axis for loop in block.loops if loop.axis in serial]
    if in_order != sorted(in_order):
        raise ScheduleError(f"the loops of {block.name} must keep their order: they may store to the same element")


def verify_bindings(nest: Nest) -> None:
    """The rules for a GPU's blocks and threads. They concern visible loops, so the nest must not be realized yet."""
    for block in nest.blocks:
        kinds = [loop.kind for loop in block.visible]
        for place, loop in enumerate(block.visible):
            if not loop.kind.is_bound:
                continue
            name, to_threads = f"{block.name}.{loop.name}", loop.kind.is_thread
            if loop.kind in kinds[:place] and loop.kind is not Kind.VIRTUAL_THREAD:
                raise ScheduleError(f"{name} cannot be bound to {loop.kind}: another loop of the stage already is")
            if block.reduces(loop) and not to_threads:
                raise ScheduleError(f"{name} is a reduction loop, which only the threads of one block can share")
            if block.site is not None and not to_threads:
                raise ScheduleError(f"{name} cannot be bound to {loop.kind}: only the loops of a root stage can")
            if any(x.kind is Kind.PARALLEL for x in nest.root_of(block).visible):
                raise ScheduleError(f"{name} is bound for a GPU, but its launch has a parallel loop for a CPU")


def _verify_site(nest: Nest, block: Block, site: Site, order: dict[str, int]) -> None:
    host = nest[site.stage]
    if order[host.name] <= order[block.name]:
        raise ScheduleError(f"{block.name} can only be computed inside a later stage, and {host.name} is not one")
    if host.loops[host.position(site.loop)].kind is Kind.VECTOR:
        raise ScheduleError(f"nothing can be computed inside the vectorized loop {host.name}.{site.loop}")
    if block.store is not None and block.follows is None:
        raise ScheduleError(f"{block.name} is a result, so all of it must be computed; use compute_with")
    if any(other.store is not None and other.store.serial for other in nest.blocks) and block.follows is not None:
        raise ScheduleError("the stages of a scatter cannot share loops")


def _verify_follower(nest: Nest, block: Block) -> None:
    """A follower's tiles must cover it exactly once, and hold all that is read of it in the same iteration."""
    assert block.site is not None and block.follows is not None
    host = nest[block.site.stage]
    depth = host.position(block.site.loop) + 1
    if host.site is not None or any(loop.kind is Kind.PARALLEL for loop in host.loops[depth:]):
        raise ScheduleError(f"{block.name} can only share loops with a root stage, and only all its parallel ones")
    leads = [lead for lead in block.follows if lead is not None]
    if len(block.follows) != block.stage.rank or len(set(leads)) != len(leads):
        raise ScheduleError(f"each axis of {block.name} must follow a different axis of {host.name}, or none")
    for lead, extent in zip(block.follows, block.stage.shape, strict=True):
        if lead is not None and not (0 <= lead < host.stage.rank and host.stage.shape[lead] is extent):
            raise ScheduleError(f"{host.name} has no output axis {lead} of extent {extent} for {block.name} to follow")
    shared = {loop.axis for loop in host.loops[:depth]}
    if not shared <= set(leads):
        raise ScheduleError(f"{block.name} has no axis for some loop of {host.name} around {block.site.loop}")
    if any(loop.is_expanded for loop in host.loops[:depth]):
        raise ScheduleError(f"{block.name} cannot share the unrolled loops of {host.name}")
    point = tuple(
        Span.exactly(Axis(f"at{axis}", span.extent).index, ONE) if axis in shared else span
        for axis, span in enumerate(whole(host))
    )
    regions = regions_inside(nest, block.site, point)
    if any(reader.name in regions for reader in nest.readers(block.name)):
        for lead, span in zip(block.follows, needed(nest, block, regions), strict=True):
            if lead is not None and lead in shared and span != point[lead]:
                raise ScheduleError(f"{block.name} is read beyond the tile that it shares with {host.name}")
