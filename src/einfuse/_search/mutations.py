"""Small changes to a schedule. Each gives steps that may be illegal, or None where it has nothing to change."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from einfuse._backends.script import address_of, even_size, parts, stride_of
from einfuse._base.limits import ALIGNMENT
from einfuse._expr.index import as_index
from einfuse._schedule.nest import Block, Kind, Loop, Nest
from einfuse._schedule.steps import Annotate, ComputeAt, ComputeRoot, Pack, Prefetch, Reorder, Split, Step
from einfuse._search.candidates import Candidate, Space
from einfuse._search.sketches import sites_for

Steps = Sequence[Step] | None
_LONGEST_UNROLL = 16
_MOST_PREFETCHES = 4


def mutate(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    (mutation,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
    return mutation(space, parent, rng)


def _some_block(parent: Candidate, rng: random.Random) -> Block:
    """Reductions take most of the time, and their hosts hold their outer loops."""
    nest = parent.nest
    hosts = {site.stage for block in nest.blocks if block.stage.reducer for site in nest.sites_around(block)}
    scheduled = [any(loop.kind is not Kind.SERIAL for loop in block.loops) for block in nest.blocks]
    weights = [
        4 if x.stage.reducer or x.name in hosts else 0.05 + on for x, on in zip(nest.blocks, scheduled, strict=True)
    ]
    return rng.choices(nest.blocks, weights)[0]


def _tile_size(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    """Resize one tile, with the tiles and panels of other stages that match it. Outer tiles stay multiples of it."""
    task, block = space.task, _some_block(parent, rng)
    axes: dict[int, object] = {}
    lengths: dict[int, int] = {}
    for place, (step, nest) in enumerate(zip(parent.structure, space.trace(parent.structure), strict=False)):
        if isinstance(step, Split) and not isinstance(step.factor, tuple):
            loop = nest[step.stage].find(step.loop)
            axes[place] = loop.axis, nest[step.stage].stage.all_axes[loop.axis].extent, loop.step
            lengths[place] = task.value(as_index(step.factor))
        elif isinstance(step, Pack) and step.panel:
            axes[place] = step.order[-1], nest[step.stage].stage.all_axes[step.order[-1]].extent, as_index(1)
            lengths[place] = step.panel
    own = [
        (at, x)
        for at, x in enumerate(parent.structure)
        if at in axes and isinstance(x, Split) and x.stage == block.name
    ]
    if not own:
        return None
    chosen, split = rng.choice(own)
    *_, before = space.trace(parent.structure[:chosen])
    old, extent = lengths[chosen], max(task.value(before[split.stage].find(split.loop).trips), 1)
    alike = [place for place in axes if axes[place] == axes[chosen]]
    is_vector = any(loop.name == split.loop + "i" and loop.kind is Kind.VECTOR for loop in block.loops)
    unit = (
        task.lanes(block.stage) if is_vector else max((n for n in map(lengths.get, alike) if n and n < old), default=1)
    )
    pieces = parts(extent, old)
    even = [
        even_size(extent, parts(parts(extent, n), unit) * unit, unit) for n in range(max(pieces - 2, 1), pieces + 3)
    ]
    choices = [old - unit, old + unit, old // 2 // unit * unit, 2 * old, *rng.sample(even, 2)]
    new = rng.choice([n for n in choices if 0 < n < extent + unit and n != old] or [old])
    steps = list(parent.steps)
    for place in alike:
        step, length = steps[place], lengths[place]
        length = new if length == old else max(round(length / new), 1) * new if length > old else length
        if isinstance(step, Pack):
            steps[place] = replace(step, panel=length)
        elif isinstance(step, Split) and length != lengths[place]:
            steps[place] = replace(step, factor=length)
    return steps


def _relaid(parent: Candidate, block: Block, loops: Sequence[Loop], parallel: int | None = None) -> list[Step]:
    """The block with its loops in this order, and so many of them parallel."""
    count = sum(loop.kind is Kind.PARALLEL for loop in block.loops) if parallel is None else parallel
    wanted = [
        Kind.PARALLEL if at < count else Kind.SERIAL if x.kind is Kind.PARALLEL else x.kind
        for at, x in enumerate(loops)
    ]
    marks = [Annotate(block.name, x.name, kind) for x, kind in zip(loops, wanted, strict=True) if kind is not x.kind]
    return [*parent.steps, Reorder(block.name, tuple(loop.name for loop in loops)), *marks]


def _turning(block: Block) -> list[Loop]:
    return [loop for loop in block.loops if loop.trips.hi > 1 and loop.kind is not Kind.VECTOR]


def _order(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    """Swap two loops that are neighbours but for loops that run once. What was placed in the inner stays innermost."""
    block = _some_block(parent, rng)
    if len(turning := _turning(block)) < 2:
        return None
    at = rng.randrange(len(turning) - 1)
    outer, inner = turning[at : at + 2]
    steps = _relaid(parent, block, [inner if x is outer else outer if x is inner else x for x in block.loops])
    guests = [x for x in parent.nest.blocks if x.site and (x.site.stage, x.site.loop) == (block.name, inner.name)]
    return steps + [ComputeAt(guest.name, block.name, outer.name) for guest in guests if guest.follows is None]


def _new_level(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    """Group the iterations of a loop, and move the loop over the groups outward."""
    block = _some_block(parent, rng)
    loops = [loop for loop in _turning(block) if not loop.is_expanded and space.task.value(loop.trips) > 3]
    if not loops:
        return None
    loop = rng.choice(loops)
    trips, place = space.task.value(loop.trips), block.loops.index(loop)
    split = Split(block.name, loop.name, even_size(trips, round(trips ** rng.uniform(0.3, 0.9))))
    names = [x.name + "i" * (x is loop) for x in block.loops]
    to = rng.randint(max((at + 1 for at, x in enumerate(block.loops[:place]) if x.axis == loop.axis), default=0), place)
    names.insert(to, loop.name + "o")
    count = sum(x.kind is Kind.PARALLEL for x in block.loops)
    marks = [Annotate(block.name, name, Kind.PARALLEL) for name in names[: count + (to < count)]]
    return [
        *parent.steps,
        Annotate(block.name, loop.name, Kind.SERIAL),
        split,
        Reorder(block.name, tuple(names)),
        *marks,
    ]


def _parallelism(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    block = parent.nest.root_of(_some_block(parent, rng))
    most = next((at for at, x in enumerate(block.loops) if x.is_expanded or block.reduces(x)), len(block.loops))
    return _relaid(parent, block, block.loops, rng.randint(min(most, 1), most))


def _unroll(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    """Roll up the outermost unrolled loop, or unroll the next one, whole or in part."""
    block = _some_block(parent, rng)
    unrolled = [loop for loop in _turning(block) if loop.kind is Kind.UNROLL]
    serial = [loop for loop in _turning(block) if loop.kind is Kind.SERIAL]
    if unrolled and rng.random() < 0.4:
        return [*parent.steps, Annotate(block.name, unrolled[0].name, Kind.SERIAL)]
    if not serial:
        return None
    name = serial[-1].name
    if serial[-1].trips.hi <= _LONGEST_UNROLL:
        return [*parent.steps, Annotate(block.name, name, Kind.UNROLL)]
    return [*parent.steps, Split(block.name, name, rng.choice([2, 4])), Annotate(block.name, name + "i", Kind.UNROLL)]


def _location(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    nest = parent.nest
    movable = [x for x in nest.blocks if not x.store and any(loop.kind is not Kind.SERIAL for loop in x.loops)]
    if not movable:
        return None
    block = rng.choice(movable)
    site = rng.choice([None, *sites_for(nest, block)])
    if site is not None:
        return [*_relaid(parent, block, block.loops, 0), ComputeAt(block.name, site.stage, site.loop)]
    count = next((at for at, x in enumerate(block.loops) if x.is_expanded or block.reduces(x)), len(block.loops))
    return [*_relaid(parent, block, block.loops, count), ComputeRoot(block.name)]


def _prefetch(space: Space, parent: Candidate, rng: random.Random) -> Steps:
    """Drop a stage's prefetches, move them, or fetch one of its operands some way ahead."""
    block = _some_block(parent, rng)
    old = [step for step in parent.steps if isinstance(step, Prefetch) and step.stage == block.name]
    others = [step for step in parent.steps if step not in old]
    if old and rng.random() < 0.6:
        shift = rng.choice([-1, 1]) * (64 << rng.randrange(7))
        return others if rng.random() < 0.5 else others + [replace(step, address=step.address + shift) for step in old]
    loops = [loop for loop in _turning(block) if not loop.is_expanded]
    if not loops:
        return None
    axis = block.stage.all_axes[loops[-1].axis]
    reads = [x for x in block.stage.reads if axis in x.vars and _in_memory(parent.nest, x.source.name)]
    if not reads or (address := address_of(read := rng.choice(reads))).lookups:
        return None
    line, advance = ALIGNMENT // read.dtype.bytes, stride_of(address, axis) * space.task.value(loops[-1].step)
    ahead = max(min(advance, 1 << 16), line) << rng.randrange(2, 9)
    offsets = range(ahead, ahead + (advance if advance <= _MOST_PREFETCHES * line else 1), line)
    kept = [step for step in old if step.tensor != read.source.name]
    return others + kept + [Prefetch(block.name, loops[-1].name, read.source.name, address + x) for x in offsets]


def _in_memory(nest: Nest, name: str) -> bool:
    return name not in nest.by_name or not nest[name].is_in_scratch


_WEIGHTS: dict[Callable[[Space, Candidate, random.Random], Steps], int] = {
    _tile_size: 10, _order: 3, _new_level: 2, _location: 2, _unroll: 2, _parallelism: 1, _prefetch: 2,
}  # fmt: skip
