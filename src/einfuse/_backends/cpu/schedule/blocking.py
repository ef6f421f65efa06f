"""Cache blocking for a contraction: how many rows stay in cache while the panels stream past them."""

from math import prod

from einfuse._backends.cpu.schedule.panels import is_worth_packing, turn_of
from einfuse._backends.cpu.schedule.tiles import contraction_tile
from einfuse._backends.script import Loops, Script, address_of, depth_of, even_size, extents_of, parts, stride_of
from einfuse._cost.cycles import CACHE_SHARE, SHARE_OF_AN_OPERAND, SHARE_THAT_STAYS
from einfuse._expr.index import Index, IndexLike, as_index, ceil_div, maximum, product
from einfuse._schedule.nest import Kind, Site
from einfuse._tensor.contraction import Roles, dots_of
from einfuse._tensor.ir import Stage, tensor_of
from einfuse._tensor.patterns import estimate

_ROWS_TO_HIDE_A_PANEL = 96  # with fewer to a block, fetching the panels again takes as long as using them
_FEWEST_ROWS = 64  # in a block, even if they overflow the cache
_SHORTEST_CUT_DEPTH = 256  # a shorter one would not repay storing and reloading the accumulators
_SHARE_OF_A_CUT_PANEL = SHARE_THAT_STAYS / 2  # one is in use, and one is being fetched
_STEPS_A_CUT, _STEPS_A_TENSORIZED_CUT = 8, 16  # a long depth is cut at multiples of what an iteration takes
_TILES_A_THREAD = 4  # with fewer, evening the blocks out would leave mostly tails
_MOST_SIMULATED = 256  # tasks, which show well enough how they are shared
_STEPS_A_SWEEP = 16  # rows of unpacked panels that the hardware prefetcher follows at once
_FAR = 1024  # bytes between those rows, from which it takes them for separate streams


class Blocking:
    """Rows go in blocks of `size` along the axis `axis`, and the row axes outside it take a loop each.

    If the panels are `resident` in cache, a block is small enough for the first level. If `steps` is set, the
    outermost reduction axis goes in blocks of that many too. `depth` counts the steps of all that share the tile.
    """

    def __init__(self, script: Script, stage: Stage, roles: Roles, depth: int) -> None:
        self.stage, self.roles = stage, roles
        target, extents = script.target, extents_of(stage)
        self.tile = tile = contraction_tile(script, stage, roles, extents)
        self.rows = rows = prod(extents[axis] for axis in roles.rows)
        columns, batch = extents[stage.rank - 1], prod(extents[axis] for axis in roles.batch)
        dynamic = any(stage.shape[axis].value is None for axis in roles.rows)

        column_bytes = stage.dtype.bytes * depth * (len(roles.panels) if dots_of(stage) else 1)
        row_bytes, panel_bytes = max(column_bytes // _overlap(stage, roles), 1), column_bytes * tile.width
        weight_bytes = column_bytes * columns * (batch if roles.has_weights else 1)
        self.resident = weight_bytes <= target.l2_bytes * SHARE_THAT_STAYS and (dynamic or rows > columns)
        # Beside the block, the cache holds the panel in use and the one being fetched.
        room = target.l1_bytes // 2 if self.resident else int(target.l2_bytes * CACHE_SHARE) - 2 * panel_bytes
        most = max(room, 0) // row_bytes

        # A tile's rows are then too far apart for the hardware prefetcher, and too many to be in the cache already.
        self.streams_its_result = not self.resident and rows * columns * stage.dtype.bytes > target.l2_bytes // 2

        self.steps: int | None = None
        starved = most < (_ROWS_TO_HIDE_A_PANEL if dynamic else min(rows, _ROWS_TO_HIDE_A_PANEL))
        if depth == depth_of(stage) and weight_bytes > target.l2_bytes and _strides_far(stage, roles, rows):
            # The panels are read where they lie: a few of their rows at a time, each from end to end.
            self.steps, most = max(_STEPS_A_SWEEP * extents[stage.rank] // depth, 1), rows
        elif starved and not self.resident and rows > tile.rows and _SHORTEST_CUT_DEPTH < depth == depth_of(stage):
            outermost = extents[stage.rank]
            fitting = max(int(target.l2_bytes * _SHARE_OF_A_CUT_PANEL) * outermost // panel_bytes, 1)
            unit = 1 if outermost <= _STEPS_A_CUT**2 else _STEPS_A_TENSORIZED_CUT if tile.unit else _STEPS_A_CUT
            self.steps = even_size(outermost, fitting, unit)
            most = int(target.l2_bytes * SHARE_OF_AN_OPERAND) * outermost // (row_bytes * self.steps)
        most = max(most, tile.rows if self.resident else _FEWEST_ROWS)

        # There must be tasks for every thread however few the rows turn out to be.
        rows = prod(estimate(stage.shape[axis], 1) for axis in roles.rows) if dynamic else rows
        if self.steps is not None and (for_a_panel := parts(script.threads, batch * parts(columns, tile.width))) > 1:
            most = min(most, _FEWEST_ROWS if dynamic else max(parts(rows, for_a_panel), _TILES_A_THREAD * tile.rows))
        self.blocks = max(parts(rows, most), 1)
        self.is_one_block = self.rows <= most
        by_rows = self.blocks > 1 or (rows > 2 * columns and batch < script.threads)
        if by_rows and self.steps is None and rows >= _TILES_A_THREAD * script.threads * tile.rows:
            self.blocks = parts(self.blocks, script.threads) * script.threads
        self.axis, self.size = self._cut(most if dynamic and self.blocks == 1 else parts(rows, self.blocks))

    def _cut(self, rows: int) -> tuple[int, IndexLike]:
        """The axis and the size along it, for blocks of about so many rows. Blocks along an axis are equal."""
        axis, size = -1, 1
        for axis in reversed(self.roles.rows):
            extent, unit = self.stage.shape[axis], self.tile.rows if axis == self.tile.row else 1
            if extent.value is None:
                tiles = ceil_div(extent, unit)
                blocks = maximum(ceil_div(tiles, parts(rows, unit)), 1)
                return axis, maximum(ceil_div(tiles, blocks), 1) * unit
            whole = max(extent.value, 1)
            size = even_size(whole, parts(rows, unit) * unit, unit)
            if rows < 2 * whole:
                break
            rows //= whole
        return axis, size

    def heights(self) -> list[int]:
        """The estimated lengths of the first blocks along `axis`, enough of them to show how they are shared."""
        if self.axis < 0 or self.stage.shape[self.axis].value is None:
            return [1]
        extents, size = extents_of(self.stage), estimate(as_index(self.size))
        along = [min(size, extents[self.axis] - first) for first in range(0, extents[self.axis], size)]
        repeats = max(estimate(product(self.stage.shape[: self.axis]), 1), 1)
        return (along * min(repeats, _MOST_SIMULATED))[:_MOST_SIMULATED]

    def open_block(self, loops: Loops) -> Site | None:
        for axis in self.roles.rows:
            if axis == self.axis:
                loops.cut(axis, self.size, Kind.PARALLEL)
                break
            loops.take(axis, Kind.PARALLEL)
        return loops.site

    def turn(self, stage: Stage) -> tuple[Index, Index]:
        """The number of a register tile within its block, and how many there are."""
        sizes = [1 if axis < self.axis else self.size if axis == self.axis else n for axis, n in enumerate(stage.shape)]
        return turn_of(stage, self.roles, self.tile, sizes)


def _strides_far(stage: Stage, roles: Roles, rows: int) -> bool:
    read = roles.panels[0]
    step = stride_of(address_of(read), stage.reduce_axes[-1]) * stage.dtype.bytes
    return not is_worth_packing(stage, read, roles, rows) and step >= _FAR


def _overlap(stage: Stage, roles: Roles) -> int:
    """How many rows share each element of the streamed operand, as they do in a window."""
    read, extents = roles.streams[0], extents_of(stage)
    touched = prod(extent for axis, extent in zip(stage.all_axes, extents, strict=True) if axis in read.vars)
    return max(round(touched / max(estimate(tensor_of(read).size), 1)), 1)
