"""Schedules a kernel as a series of launches, for when its shared axes cannot occupy the threads.

Each large stage is a root, and a reduction with few results is done in two phases, so all threads share each row.
"""

from math import prod

from einfuse._backends.cpu.schedule.products import schedule_product
from einfuse._backends.cpu.schedule.single import schedule_inside, schedule_root
from einfuse._backends.script import Script, extents_of, parts
from einfuse._expr.index import IndexLike, ceil_div, maximum, product
from einfuse._schedule.nest import Block, Site
from einfuse._schedule.steps import Inline, Rfactor
from einfuse._tensor.contraction import product_of
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import axes_in, instructions, points

LONG_ROW = 1 << 15  # elements from which a row is worth sharing among threads
_RUNS_A_THREAD, _TERMS_A_STEP = 8, 64  # runs are enough to even out the threads, and whole tiles long
ROWS_A_THREAD = 4  # from which whole rows occupy the threads evenly enough
_RESULTS_OF_A_TASK = 64 * 64  # of a product; fewer would reuse their operands too little
_TINY = 64  # points that each task can afford to repeat
_CHEAPER_THAN_MEMORY = 32  # instructions


def schedule_phases(script: Script) -> None:
    _recompute_cheap_stages(script)
    for stage in [block.stage for block in script.nest.blocks]:
        few = stage.size.value is None or stage.size.value < ROWS_A_THREAD * script.threads
        if is_narrow_product(stage) if product_of(stage) else stage.reducer and few and points(stage).hi >= LONG_ROW:
            _factor(script, stage.name)
    sites: dict[str, Site | None] = {}
    for block in reversed(script.nest.blocks):
        hosts = {sites.get(reader.name) for reader in script.nest.readers(block.name)}
        if len(hosts) == 1 and None not in hosts and _is_tiny(script, block):
            site = sites[block.name] = hosts.pop()
            assert site is not None
            script.place(block.name, site, 0)
            schedule_inside(script, [block.name], [1] * block.stage.rank)
        elif product_of(block.stage):
            schedule_product(script, [block.name], [])
        else:
            sites[block.name] = schedule_root(script, [block.name])


def is_narrow_product(stage: Stage) -> bool:
    """Whether its results are too few to share among threads, though it may have many terms."""
    return stage.size.hi <= _RESULTS_OF_A_TASK and product(x.extent for x in stage.reduce_axes).hi >= LONG_ROW


def _recompute_cheap_stages(script: Script) -> None:
    """Between launches a large stage goes through memory, which costs more than computing it twice."""
    for name in reversed([block.name for block in script.nest.blocks]):
        block, readers = script.nest[name], script.nest.readers(name)
        stage = block.stage
        streams = sum(len(axes_in(read)) == stage.rank for read in stage.reads)
        once = all(points(reader.stage) is stage.size for reader in readers)
        cheap = (
            instructions(stage.body) + max((instructions(x.stage.body) for x in readers), default=0)
            <= _CHEAPER_THAN_MEMORY
        )
        if not (block.store or stage.reducer) and stage.size.hi >= LONG_ROW and streams == 1 and once and cheap:
            script.add(Inline(name))


def _factor(script: Script, name: str) -> None:
    stage, runs = script.stage(name), _RUNS_A_THREAD * script.threads
    extents = extents_of(stage)
    axis = max(range(stage.rank, len(extents)), key=lambda axis: min(extents[axis], runs))
    extent, unit = stage.all_axes[axis].extent, _TERMS_A_STEP if axis == len(extents) - 1 else 1
    if extent.value and not extent.value % runs and extent.value >= runs * unit:
        unit = 1  # equal runs need no guard, and so can be read several at a time
    length: IndexLike = maximum(ceil_div(extent, runs * unit), 1) * unit
    if extent.value is None or parts(extent.value, unit) > 1:
        script.add(Rfactor(name, axis, length, f"{name}_runs"))


def _is_tiny(script: Script, block: Block) -> bool:
    """Whether each task of the only reader can compute its part: few elements, each of few terms."""
    stage = block.stage
    totals = f"{block.name}_runs" in script.nest.by_name
    reads_totals = stage.reducer is None and all(
        operand.name in script.nest.by_name and _is_tiny(script, script.nest[operand.name])
        for operand in stage.operands
    )
    small = points(stage).value is not None and prod(extents_of(stage)) <= _TINY
    return block.store is None and (totals or small or (reads_totals and bool(stage.operands)))
