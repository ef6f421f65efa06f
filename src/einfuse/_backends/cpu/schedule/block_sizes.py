"""Chooses how much of each shared axis a task takes, by the cost model."""

from collections.abc import Sequence
from math import prod

from einfuse._backends.cpu.schedule.tiles import tensorized_tile, tile_for
from einfuse._backends.script import Script, depth_of, extents_of, parts
from einfuse._cost.loops import loop_cycles, reload_cycles, rounds
from einfuse._cost.micro_kernel import best_micro_kernel, temporary_registers
from einfuse._expr.index import LARGEST_SIZE, ZERO, Axis, Index, IndexLike, maximum, minimum, product
from einfuse._expr.scalar import Read, When
from einfuse._tensor.contraction import contraction_of, product_of
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import estimate, instructions, modest_estimate

Extents = dict[str, list[int]]  # for each stage, those of its output axes within one block
_MOST_DYNAMIC_ROWS, _MOST_DYNAMIC_TILES = 16, 4  # in a block along a symbolic axis, so that a short one is shared too
_FEWEST_VECTORS, _FEWEST_VECTORS_WITH_A_HALO = 4, 2  # in a row of a block, to repay starting it
_BORDER, _COPY, _WINDOW_LOAD = 0.2, 3, 0.4  # instructions a point: padding in place, padding a copy, a shared load
_LONG_ROW = 64  # beside which the work done once a row need not be vectorized


class BlockSizes:
    """Estimates the time of the kernel for each choice of block sizes along the shared axes."""

    def __init__(self, script: Script, shared: int) -> None:
        self.script, self.shared = script, shared
        self.stages = script.kernel.stages
        self.lead = script.stage(script.kernel.aligned[-1])
        self.whole = extents_of(self.lead)[:shared]
        if modest_estimate(self.lead.size) < estimate(self.lead.size):
            self.whole = [max(estimate(extent, 1), 1) for extent in self.lead.shape[:shared]]
        self.contractions = {stage.name: found for stage in self.stages if (found := product_of(stage))}
        # The stages that take cache: a reduction stays in registers, and what is padded lies inside its padding.
        padded = {x.name for stage in self.stages if isinstance(stage.body, When) for x in stage.operands}
        self.tiles = [stage for stage in self.stages if stage.reducer is None and stage.name not in padded]
        self.work = {stage.name: _instructions_a_point(stage, script) for stage in self.stages}
        aligned = [found for name, found in self.contractions.items() if name in script.kernel.aligned]
        self.batch = {axis for found in aligned for axis in found.batch if axis < shared}
        self.units = [1] * shared
        long_rows = any(stage.reducer and depth_of(stage) >= _LONG_ROW for stage in self.stages)
        for stage in sorted(self.stages, key=lambda stage: (stage.name in self.contractions, bool(stage.reducer))):
            if stage.name in script.kernel.aligned and (stage.reducer or stage.rank > shared or not long_rows):
                tile = tile_for(script, [stage.name], extents_of(stage)[: stage.rank])
                for axis, unit in (
                    (tile.row, tile.rows),
                    (tile.vector, max(tile.width, _FEWEST_VECTORS * script.target.lanes)),
                ):
                    if axis is not None and axis < shared:
                        self.units[axis] = unit
        halos = [found for name, found in self.contractions.items() if name not in script.kernel.aligned]
        for stage in self.stages if halos else ():
            if stage.reducer and stage.name in script.kernel.aligned and stage.name not in self.contractions:
                # Cutting the rows of a halo's register tiles would leave their lengths to run time.
                tile = tile_for(script, [stage.name], extents_of(stage)[: stage.rank])
                for axis, unit in (
                    (tile.row, LARGEST_SIZE),
                    (tile.vector, _FEWEST_VECTORS_WITH_A_HALO * script.target.lanes),
                ):
                    if axis is not None and axis < shared:
                        self.units[axis] = unit

    def extents(self, sizes: Sequence[int]) -> Extents:
        found: Extents = {}
        for stage in reversed(self.stages):
            whole = extents_of(stage)[: stage.rank]
            if stage.name in self.script.kernel.aligned:
                found[stage.name] = [*sizes, *whole[self.shared :]]
                continue
            found[stage.name] = [1] * stage.rank
            for reader in self.stages:
                lengths = dict(
                    zip(reader.all_axes, found.get(reader.name, []) + extents_of(reader)[reader.rank :], strict=False)
                )
                subscripts = zip(
                    *(read.indices for read in reader.reads if read.source.name == stage.name), strict=True
                )
                for axis, indices in enumerate(subscripts):
                    found[stage.name][axis] = max(found[stage.name][axis], min(_reach(indices, lengths), whole[axis]))
        return found

    def cycles(self, sizes: Sequence[int]) -> float:
        extents = self.extents(sizes)
        held = sum(prod(extents[stage.name]) * stage.dtype.bytes for stage in self.tiles)
        task = sum(self._stage_cycles(stage, extents[stage.name], held) for stage in self.stages)
        tasks = prod(map(parts, self.whole, sizes))
        filled = prod(self.whole) / (tasks * prod(sizes))
        return task * rounds(tasks, self.script.threads) * (1 + filled) / 2  # a short task saves half of what it lacks

    def _stage_cycles(self, stage: Stage, extents: list[int], held: int) -> float:
        target, depth = self.script.target, depth_of(stage)
        if contraction := self.contractions.get(stage.name):
            rows = extents[contraction.rows[-1]] if contraction.rows else 1
            in_blocks = extents[-1] < extents_of(stage)[stage.rank - 1]
            tile = best_micro_kernel(
                target,
                self.script.lanes(stage),
                rows,
                extents[-1],
                depth,
                exact=in_blocks,
                temporaries=temporary_registers(stage),
            )
            panels = prod(extents[axis] for axis in contraction.batch) * extents[-1] * depth * stage.dtype.bytes
            tensorized = tensorized_tile(self.script, stage, contraction, extents)
            cycles = tensorized[1] if tensorized else tile.cycles
            return prod(extents[:-1]) // rows * cycles + reload_cycles(target, panels)
        return loop_cycles(target, extents, depth * self.work[stage.name], held)

    def best_sizes(self) -> list[int]:
        """The best block met while shrinking the axis that costs least each time, or else the outermost one."""
        found = []
        for tried in (self.shared, 1):
            sizes = [1 if axis in self.batch else extent for axis, extent in enumerate(self.whole)]
            found.append((self.cycles(sizes), sizes))
            while options := [option for axis in range(self.shared) if (option := self._shrunk(sizes, axis))]:
                found.append(min(((self.cycles(x), x) for x in options[:tried]), key=lambda pair: pair[0]))
                sizes = found[-1][1]
        return min(found, key=lambda pair: pair[0])[1]

    def _shrunk(self, sizes: list[int], axis: int) -> list[int] | None:
        unit, whole = self.units[axis], self.whole[axis]
        count = parts(whole, sizes[axis])
        while sizes[axis] > unit:
            count += 1 if count < 4 else count // 8 * 2 or 1  # about a quarter more, and even
            if (size := parts(parts(whole, count), unit) * unit) < sizes[axis]:
                return [*sizes[:axis], size, *sizes[axis + 1 :]]
        return None

    def factor(self, axis: int, sizes: Sequence[int]) -> IndexLike:
        """Where rows have a length that is only known at the call, so is the number of them in a block."""
        aligned = [stage for stage in self.stages if stage.name in self.script.kernel.aligned]
        row_bytes = sum(
            (product(x.extent for x in stage.all_axes[self.shared :]) * stage.dtype.bytes for stage in aligned), ZERO
        )
        has_rows = any(stage.name in self.contractions for stage in aligned)
        if has_rows and self.lead.shape[axis].value is None and axis not in self.batch:
            return parts(min(sizes[axis], _MOST_DYNAMIC_TILES * self.units[axis]), self.units[axis]) * self.units[axis]
        if row_bytes.value is not None or self.contractions:
            return sizes[axis]
        if axis < self.shared - 1:
            return 1
        return minimum(maximum((ZERO + self.script.target.l1_bytes) // row_bytes, 1), _MOST_DYNAMIC_ROWS)


def _instructions_a_point(stage: Stage, script: Script) -> float:
    """Those that limit its speed: conditions are settled by cutting loops, and a window's loads are shared."""
    if isinstance(stage.body, When):
        inside = stage.body.args[1]
        in_place = isinstance(inside, Read) and inside.source.name in script.nest.by_name
        return _BORDER if in_place else _COPY + instructions(inside)
    if (found := contraction_of(stage)) and found.windows:
        return _WINDOW_LOAD + max(instructions(stage.body), 1)
    return len(stage.reads) + instructions(stage.body)


def _reach(indices: Sequence[Index], lengths: dict[Axis, int]) -> int:
    """How many values some neighbouring subscripts take over a box with these lengths."""
    offsets = [index.offset for index in indices]
    strides = ((indices[0].stride(axis), length) for axis, length in lengths.items())
    moves = sum((length - 1) * (1 if stride is None else abs(estimate(stride))) for stride, length in strides)
    return 1 + moves + max(offsets) - min(offsets)
