"""Draws schedules from scratch. Rules that look only at how stages read fix the outline; chance fills it in.

Stages are visited from last to first: inline a cheap one; factor a long reduction with few results; give a result
with reuse a cache; tile at several levels, with the reduction that a stage finishes inside its tiles; pack panels.
"""

import random
from dataclasses import dataclass
from math import prod

from einfuse._backends.cpu.schedule.inner import tensorize
from einfuse._backends.cpu.schedule.tiles import tensorized_tile
from einfuse._backends.script import Loops, Script, address_of, even_size, parts, stride_of
from einfuse._schedule.nest import Block, Kind, Nest, Site
from einfuse._schedule.steps import CacheWrite, ComputeAt, Inline, Pack, Rfactor, Step
from einfuse._search.task import Task
from einfuse._target.units import Unit
from einfuse._tensor.contraction import columns_of, is_constant, product_of, reduced_reads
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import has_conditions, instructions, switch_axes

_FEW_RESULTS_A_THREAD = 16
_LONG_REDUCTION = 2048
_CHEAP = 4  # instructions


def sites_for(nest: Nest, block: Block) -> list[Site]:
    """The loops around all that read the block, outermost first, down to the first that is expanded."""

    def around(inner: Block, last: int) -> list[Site]:
        outer = [] if inner.site is None else around(host := nest[inner.site.stage], host.position(inner.site.loop))
        return outer + [Site(inner.name, loop.name) for loop in inner.loops[: last + 1]]

    chains = [around(reader, len(reader.loops)) for reader in nest.readers(block.name)]
    common = []
    for site, *others in zip(*chains, strict=False):
        if any(other != site for other in others) or nest[site.stage].find(site.loop).is_expanded:
            break
        common.append(site)
    return common


@dataclass(frozen=True)
class _Tiling:
    """`registers` has the innermost tile's length along some axes, the `vector` one last. Each of the `levels`
    outside it has tile lengths by axis, in loop order. If `carried`, a reduction axis is cut between the last two.
    The innermost tile may be tensorized on a `unit`.
    """

    vector: int | None
    registers: dict[int, int]
    levels: list[dict[int, int]]
    carried: tuple[int, int] | None
    unit: Unit | None


def draw_sketch(task: Task, rng: random.Random) -> list[Step]:
    """The steps may still be illegal."""
    return _Sketch(task, rng).run()


class _Sketch:
    def __init__(self, task: Task, rng: random.Random) -> None:
        self.task, self.rng, self.script = task, rng, Script(task.kernel, task.cpu, task.threads)
        self.done: set[str] = set()
        # Stages that share their outer axes may all be computed in the last of the loops over those, `rows`.
        self.is_together = len(task.kernel.stages) > 1 and self.chance(0.6)
        self.rows: Site | None = None

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def run(self) -> list[Step]:
        for name in reversed(list(self.script.nest.by_name)):
            self._restructure(self.script.nest[name])
        while waiting := [block for block in self.script.nest.blocks if block.name not in self.done]:
            self._schedule(waiting[-1])
        return self.script.steps

    def _restructure(self, block: Block) -> None:
        stage, extents = block.stage, self.task.extents(block.stage)
        results, terms = prod(extents[: stage.rank]), prod(extents[stage.rank :])
        if stage.reducer is None:
            cheap = instructions(stage.body) <= _CHEAP and not has_conditions(stage.body)
            if block.store is None and self.chance(0.6 if cheap else 0.1):
                self.script.add(Inline(stage.name))
        elif terms >= _LONG_REDUCTION and results <= _FEW_RESULTS_A_THREAD * self.task.threads and self.chance(0.7):
            runs = self.task.threads << self.rng.randrange(5)
            axis = max(range(stage.rank, len(extents)), key=lambda axis: min(extents[axis], runs))
            unit = 64 if axis == len(extents) - 1 else 1
            self.script.add(Rfactor(stage.name, axis, parts(extents[axis], runs * unit) * unit, f"{stage.name}_runs"))
        elif block.store is not None and columns_of(stage) and self.chance(0.3):
            self.script.add(CacheWrite(stage.name, f"{stage.name}_cache"))

    def _schedule(self, block: Block) -> None:
        stage, nest = block.stage, self.script.nest
        self.done.add(stage.name)
        sites = [] if block.store else sites_for(nest, block)
        if sites and self.chance(0.95 if self.is_together else 0.6):
            site = sites[min(self.rng.randrange(len(sites)) for _ in range(2))]
            if self.is_together and self.rows in sites and self.chance(0.9):
                site = self.rows
            self.script.add(ComputeAt(stage.name, site.stage, site.loop))
        cores = self.script.nest.finished_by(stage.name) if self.chance(0.9) else []
        self.done.update(core.name for core in cores)
        loops, is_root = Loops(self.script, stage.name), self.script.nest[stage.name].site is None
        tiling = self._tiling(cores[0] if cores else stage, is_root)
        parallel = self.rng.choice([len(tiling.levels[0]), 99, 99]) if is_root else 0
        outer = tiling.levels[: -1 if tiling.carried else None]
        for place, (axis, length) in enumerate(pair for level in outer for pair in level.items()):
            loops.cut(axis, length, Kind.PARALLEL if place < parallel else Kind.SERIAL)
            if is_root and place + 1 == min(self.task.kernel.shared, stage.rank):
                self.rows = loops.site
        for core in cores:
            assert loops.site is not None
            self.script.add(ComputeAt(core.name, stage.name, loops.site.loop))
            self._inner(Loops(self.script, core.name), tiling, is_guest=True)
        self._inner(loops, tiling, is_guest=False)

    def _length(self, unit: int, most: int) -> int:
        """A multiple of `unit` that cuts `most` about evenly, of any order of magnitude."""
        count = parts(most, unit)
        return even_size(most, unit * round(count ** min(max(self.rng.uniform(-0.2, 1.3), 0), 1)), unit)

    def _vector_axis(self, stage: Stage, extents: list[int]) -> int | None:
        packable = columns_of(stage)

        def cost(place: int) -> float:
            axis = stage.all_axes[place]
            strided = sum(stride_of(address_of(read), axis) > 1 for read in stage.reads if not is_constant(read))
            penalty = 0.3 * strided - 0.5 if axis in packable else strided + 0.2 * (place >= stage.rank)
            stored_apart = place < stage.rank - 1
            return penalty + stored_apart + 2 * (extents[place] < self.task.lanes(stage)) + self.rng.random()

        return min(range(len(extents)), key=cost, default=None)

    def _tiling(self, stage: Stage, is_root: bool) -> _Tiling:
        rng, extents, lanes = self.rng, self.task.extents(stage), self.task.lanes(stage)
        vector, spatial = self._vector_axis(stage, extents), list(range(stage.rank))
        registers = {stage.axes.index(axis): extents[stage.axes.index(axis)] for axis in switch_axes(stage)[-2:]}
        if vector is not None:
            count = min(rng.choice([1, 2, 2, 3, 4] if stage.reducer else [1, 1, 2]), parts(extents[vector], lanes))
            others = [axis for axis in spatial if axis != vector and extents[axis] > 1]
            if others and not registers and self.chance(0.9 if stage.reducer else 0.15):
                row, most = others[-1] if self.chance(0.8) else rng.choice(others), self.task.cpu.registers * 3 // 4
                registers[row] = min(rng.randint(1 + most // count // 3, most // count), extents[row])
            registers.pop(vector, None)
            registers[vector] = count * lanes
        unit, roles = None, product_of(stage)
        if roles and (found := tensorized_tile(self.script, stage, roles, extents)) and self.chance(0.85):
            tile, vector = found[0], roles.column
            registers, unit = {roles.rows[-1]: tile.rows, vector: tile.width}, tile.unit
        has_reuse = bool(columns_of(stage))
        levels = [{axis: registers.get(axis, 1) for axis in spatial}]
        for _ in range(rng.choice([1, 1, 2] if has_reuse and is_root else [0, 0, 1] if not is_root else [0, 1, 1])):
            levels.insert(0, {axis: self._length(levels[0][axis], extents[axis]) for axis in spatial})
        if has_reuse:
            kept = int(self.is_together)
            levels[kept:] = [dict(rng.sample(list(level.items()), len(level))) for level in levels[kept:]]
        carried = None
        if stage.reducer and len(levels) > 1 and (vector or 0) < stage.rank and self.chance(0.25):
            carried = (
                stage.rank,
                self._length(unit.words if unit and len(stage.reduce_axes) == 1 else 1, extents[stage.rank]),
            )
        return _Tiling(vector, registers, levels, carried, unit)

    def _inner(self, loops: Loops, tiling: _Tiling, is_guest: bool) -> None:
        """The loops within the tile that a stage shares with its reductions."""
        stage = self.script.stage(loops.stage)
        registers = {axis: n for axis, n in tiling.registers.items() if axis < len(stage.all_axes)}
        if tiling.carried and stage.reducer:
            loops.cut(stage.rank, tiling.carried[1])
        for axis, length in tiling.levels[-1].items():
            if axis not in registers:
                loops.take(axis)
            elif is_guest or tiling.carried:
                loops.cut(axis, length)
        summed = [axis for axis in range(stage.rank, len(stage.all_axes)) if axis not in registers]
        for axis in summed:
            if axis == summed[-1] and tiling.unit:
                tensorize(loops, axis, tiling.unit)
            elif axis == summed[-1] and tiling.vector not in range(stage.rank, len(stage.all_axes)):
                depth = self.task.extents(stage)[axis]
                loops.cut(axis, self.rng.choice([1, depth] if depth < 8 else [1, 2, 4]))
                loops.take(axis, Kind.UNROLL)
            loops.take(axis)
        for axis in (axis for axis in registers if axis >= stage.rank):
            loops.cut(axis, registers[axis])
        for axis in registers:
            loops.take(axis, Kind.VECTOR if axis == tiling.vector else Kind.UNROLL)
        loops.finish()
        if tiling.vector is not None and tiling.vector < stage.rank and not has_conditions(stage.body):
            self._pack(stage, tiling.vector, registers[tiling.vector])

    def _pack(self, stage: Stage, vector: int, width: int) -> None:
        for read in reduced_reads(stage):
            used = [place for place, axis in enumerate(stage.all_axes) if axis in read.vars and place != vector]
            column, batch = stage.axes[vector], sum(place < stage.rank for place in used)
            if column not in read.vars or not (is_constant(read) or batch < stage.rank - 1):
                continue
            if is_constant(read) or stride_of(address_of(read), column) > 1 or self.chance(0.6):
                number = stage.reads.index(read)
                self.script.add(Pack(stage.name, number, f"{stage.name}_{number}", (*used, vector), width, batch))
                if is_constant(read):
                    self.done.add(f"{stage.name}_{number}")
