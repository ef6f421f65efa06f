"""Picks the kind of schedule for a kernel. Where sizes are symbolic and no one kind serves, it gives several."""

from collections.abc import Callable, Sequence
from functools import partial

from einfuse._backends.cpu.schedule.attention import schedule_attention
from einfuse._backends.cpu.schedule.block_dots import block_dot_variants
from einfuse._backends.cpu.schedule.one_row import row_count, with_one
from einfuse._backends.cpu.schedule.phases import LONG_ROW, ROWS_A_THREAD, is_narrow_product, schedule_phases
from einfuse._backends.cpu.schedule.products import schedule_product
from einfuse._backends.cpu.schedule.rows import schedule_rows
from einfuse._backends.cpu.schedule.single import schedule_root
from einfuse._backends.cpu.schedule.split_attention import split_attention
from einfuse._backends.cpu.schedule.strips import Strips
from einfuse._backends.interface import Variant, at_least
from einfuse._backends.script import Script
from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ONE, ZERO, Index, maximum, product
from einfuse._schedule.nest import Block, Loop, Nest
from einfuse._schedule.regions import tight_trips
from einfuse._schedule.steps import Step, replay
from einfuse._target.cpu import Target
from einfuse._tensor.contraction import product_of
from einfuse._tensor.kernel import Kernel
from einfuse._tensor.patterns import carried_stage, estimate, points

_MOST_REPEATS = 16  # of a producer's points; halos and tails come to fewer
_SHARE_OF_REPEATS = 1 / 2  # of a kernel's points. Most others are a product's, which cost far less each


def default_schedules(kernel: Kernel, target: Target, threads: int) -> list[Variant]:
    if found := block_dot_variants(kernel, target, threads):
        return found
    usual = _variants(kernel, target, threads)
    if not kernel.shared or (rows := row_count(kernel)) is None:
        return usual
    if carried := carried_stage(kernel.stages):
        steps = _legal_steps(Script(kernel, target, threads), kernel, partial(split_attention, carried, rows))
    else:
        steps = _legal_steps(Script(with_one(kernel, rows), target, threads), kernel, _schedule_fused)
    if steps is None:
        return usual
    many = at_least(rows.index, 2)
    return [*(Variant(x.steps, x.chosen * many) for x in usual), Variant(steps, 1 - many)]


def _variants(kernel: Kernel, target: Target, threads: int) -> list[Variant]:
    def in_phases() -> tuple[Step, ...]:
        script = Script(kernel, target, threads)
        schedule_phases(script)
        return tuple(script.steps)

    strips = Strips.of(kernel, target, threads)
    apart = ONE - strips.fits if strips else _wants_phases(kernel, threads)
    if apart is ONE or (steps := _legal_steps(Script(kernel, target, threads), kernel, _schedule_fused)) is None:
        return [Variant(in_phases())]
    fused = Variant(steps, 1 - apart)
    return [fused] if apart is ZERO else [fused, Variant(in_phases(), apart)]


def _legal_steps(script: Script, kernel: Kernel, schedule: Callable[[Script], None]) -> tuple[Step, ...] | None:
    """Those that `schedule` writes, if they are legal on `kernel` and do not spend their time on repeats."""
    try:
        schedule(script)
        nest = replay(kernel, script.steps, script.target)
    except ScheduleError:
        return None
    return None if _mostly_recomputes(kernel, nest) else tuple(script.steps)


def _mostly_recomputes(kernel: Kernel, nest: Nest) -> bool:
    """As when each tile reads a few points from all over a producer, whose region is a box around them."""
    producers = [x for x in nest.blocks if x.site and x.name not in kernel.aligned]
    if not producers:
        return False
    trips, whole = tight_trips(nest), sum(estimate(points(block.stage)) for block in nest.blocks)

    def iterations(block: Block, loops: Sequence[Loop]) -> Index:
        own = product(trips[block.name, loop.name] for loop in loops)
        if block.site is None:
            return own
        host = nest[block.site.stage]
        return own * iterations(host, host.loops[: host.position(block.site.loop) + 1])

    return any(
        (computed := iterations(block, block.loops).value or 0) > _MOST_REPEATS * points(block.stage).hi
        and computed > whole * _SHARE_OF_REPEATS
        for block in producers
    )


def _wants_phases(kernel: Kernel, threads: int) -> Index:
    """1 at the sizes where the rows are long, and too few to be shared evenly."""
    if not kernel.shared:
        return ONE
    aligned = [stage for stage in kernel.stages if stage.name in kernel.aligned]
    if threads == 1 or carried_stage(aligned):
        return ZERO
    if products := [stage for stage in aligned if product_of(stage)]:
        depth = product(axis.extent for axis in products[0].reduce_axes)
        return at_least(depth, LONG_ROW) if all(map(is_narrow_product, products)) else ZERO
    rows, length = product(aligned[-1].shape[: kernel.shared]), ZERO
    for stage in aligned:
        length = maximum(length, product(axis.extent for axis in stage.all_axes[kernel.shared :]))
    uneven = at_least(rows % threads, 1) if rows.value is not None else ONE
    return at_least(length, LONG_ROW) * (1 - at_least(rows, ROWS_A_THREAD * threads)) * uneven


def _schedule_fused(script: Script) -> None:
    kernel = script.kernel
    aligned = [script.stage(name) for name in kernel.aligned]
    attached = [stage.name for stage in kernel.stages if stage.name not in kernel.aligned]
    one_shape = all(stage.rank == kernel.shared for stage in aligned)
    reductions = [stage for stage in aligned if stage.reducer is not None]
    contractions = [found for stage in reductions if (found := product_of(stage))]
    alike = len({(found.rows, found.batch) for found in contractions}) == 1
    if carried := carried_stage(aligned):
        schedule_attention(script, carried)
    elif strips := Strips.of(kernel, script.target, script.threads):
        strips.schedule(script)
    elif one_shape and alike and len(contractions) == len(reductions) <= 2:
        schedule_product(script, kernel.aligned, attached)
    elif one_shape and not contractions and not attached:
        schedule_root(script, kernel.aligned)
    else:
        schedule_rows(script, kernel.shared - (one_shape and bool(contractions) and kernel.shared > 1))
