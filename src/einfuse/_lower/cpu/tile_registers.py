"""A tensorized tile on a unit with tile registers: two by two tiles of accumulators, and two of each operand.

A move takes a whole tile. Rows and columns that do not exist hold junk, which reaches only unused accumulators.
An operand is first copied to a tile of scratch if a load could leave its buffer, if its words do not lie as the unit
wants them, or if there are too few terms, since the rest must be zeros.
"""

import itertools
from collections.abc import Iterator

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import TRUE, apply
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, as_index, is_nonneg, minimum, recombine
from einfuse._expr.scalar import Expr, Op, Read
from einfuse._loops.ir import Buffer, For, Lane, Load, Space, Statement, TileClear, TileMove, TileProduct, guarded
from einfuse._lower.arithmetic import Arithmetic
from einfuse._lower.cpu.unroll import Assign, Vector
from einfuse._lower.storage import Storage, Storages, flat
from einfuse._schedule.nest import Block
from einfuse._schedule.regions import Span, Spans
from einfuse._schedule.tensorize import TILES_A_SIDE
from einfuse._tensor.contraction import dots_of
from einfuse._tensor.ir import Tensor

SIDE = 16
_LEFT, _RIGHT = TILES_A_SIDE**2, TILES_A_SIDE**2 + TILES_A_SIDE  # the first register of each operand
_COPY = Tensor("a copied tile", [SIDE * SIDE], DType.INT32)
Part = tuple[int, Span]  # an axis, and what one tile has of it


class TileRegisters:
    """For a tile of the block over these spans. It takes the scratch from `top` to `self.top`."""

    def __init__(self, block: Block, spans: Spans, top: Index) -> None:
        assert block.unit is not None
        self.block, self.unit, self.spans = block, block.unit, spans
        self.depth, row, column = (loop.axis for loop in block.loops[-3:])
        self.rows, self.columns = list(self._parts(row, -2)), list(self._parts(column, -1))
        self.copy = Buffer(_COPY.name, _COPY.dtype, _COPY.size, Space.SCRATCH, offset=top)
        self.top = top + _COPY.size * _COPY.dtype.bytes

    def _parts(self, axis: int, position: int) -> Iterator[Part]:
        span = self.spans[axis]
        for first in range(0, min(self.block.loops[position].trips.hi, span.extent.hi, span.capacity.hi), SIDE):
            yield axis, Span(span.start + first, minimum(span.extent - first, SIDE), as_index(SIDE))

    def _accumulators(self) -> Iterator[tuple[int, int, int]]:
        """Each one's register, and the numbers of its tiles of rows and of columns."""
        for row, column in itertools.product(range(len(self.rows)), range(len(self.columns))):
            yield row * TILES_A_SIDE + column, row, column

    def scratch(self, name: str) -> Storage:
        """Memory for all the accumulators, over the stage's axes."""
        stage, side = self.block.stage, TILES_A_SIDE * SIDE
        buffer = Buffer(name, stage.dtype, as_index(side * side), Space.SCRATCH, offset=self.top)
        self.top += buffer.size * stage.dtype.bytes
        row, column = (stage.axes[x.axis].index - self.spans[x.axis].start for x in self.block.loops[-2:])
        return Storage(buffer, stage.axes, row * side + column)

    def clear(self) -> list[Statement]:
        return [TileClear(total) for total, _, _ in self._accumulators()]

    def move_accumulators(self, storage: Storage, stores: bool) -> list[Statement]:
        rank, row_axis = self.block.stage.rank, self.block.loops[-2].axis
        stride, moves = storage.formula.stride(storage.axes[row_axis]), list[Statement]()
        assert stride is not None
        for total, row, column in self._accumulators():
            spans = dict(enumerate(self.spans[:rank])) | dict([self.rows[row], self.columns[column]])
            place = Load(storage.buffer, storage.address([span.start for span in spans.values()]), TRUE, None, False)
            moves.append(TileMove(total, place, stride, stores))
        return moves

    def products(self, spans: Spans, storages: Storages) -> list[Statement]:
        """For one step along the depth. Each operand is loaded just before its first use."""
        statements, held, terms = list[Statement](), dict[int, Expr](), (self.depth, spans[self.depth])
        for a, b in (dot.args for dot in dots_of(self.block.stage)):
            for total, row, column in self._accumulators():
                left, right = _LEFT + row, _RIGHT + column
                for tile, operand, *parts in (
                    (left, a, self.rows[row], terms),
                    (right, b, terms, self.columns[column]),
                ):
                    if held.get(tile) is not operand:
                        statements += self._load(tile, operand, (parts[0], parts[1]), spans, storages)
                        held[tile] = operand
                statements.append(TileProduct(total, left, right, self.unit))
        return guarded(build.less(0, terms[1].extent), lambda: statements)

    def _load(
        self, tile: int, operand: Expr, parts: tuple[Part, Part], spans: Spans, storages: Storages
    ) -> list[Statement]:
        axes = self.block.stage.all_axes
        corner: dict[Var, Index] = {axis: span.start for axis, span in zip(axes, spans, strict=True)}
        corner |= {axes[axis]: span.start for axis, span in parts}
        (outer, down), (inner, across) = ((axes[axis], span) for axis, span in parts)

        def copied() -> list[Statement]:
            row, lane, word = Axis("copied row", as_index(SIDE)), Lane(SIDE, SIDE), Axis("word", as_index(SIDE))
            point = corner | {outer: down.start + row.index, inner: across.start + lane.index, word: lane.index}
            vector, place = (
                Vector(lane, build.less(lane.index, across.extent)),
                Read(_COPY, (row.index * SIDE + word.index,)),
            )
            value = build.select(build.less(word.index, across.extent), Arithmetic(True).expr(operand), 0)

            def rows(start: Index, stop: Index, value: Expr) -> list[Statement]:
                assign = Assign(place, value, point, {**storages, _COPY.name: flat(self.copy)}, vector, spills=True)
                return guarded(build.less(start, stop), lambda: [For(row, start, stop, [assign])])

            zeros = rows(down.extent, as_index(SIDE), build.const(0, DType.INT32)) if tile >= _RIGHT else []
            move = TileMove(tile, Load(self.copy, ZERO, TRUE, None, False), as_index(SIDE))
            return [*rows(ZERO, down.extent, value), *zeros, move]

        found = _in_place(operand, storages, corner, (outer, down), (inner, across))
        if found is None or spans[self.depth].extent.value != SIDE:
            return copied()
        place, stride = found
        first, buffer = place.indices[0], place.buffer
        end = first + stride * (SIDE - 1) + SIDE * 4 // buffer.dtype.bytes
        is_whole = down.extent.value == across.extent.value == SIDE
        fits = TRUE if is_whole else build.nonneg(buffer.size + buffer.spare // buffer.dtype.bytes - end)
        move = TileMove(tile, place, stride, streams=tile < _RIGHT and buffer.space is Space.MEMORY)
        return guarded(fits, lambda: [move]) + guarded(apply("not", fits), copied)


def _in_place(
    operand: Expr, storages: Storages, corner: dict[Var, Index], down: tuple[Axis, Span], across: tuple[Axis, Span]
) -> tuple[Load, Index] | None:
    """Its first element and the distance between its rows, if it lies in memory as a tile does."""
    parts = operand.args if isinstance(operand, Op) and operand.name == "word" else (operand,)
    reads = [part for part in parts if isinstance(part, Read) and part.sources == parts[0].sources]
    if len(reads) < len(parts):
        return None
    row, word = (Axis(f"{axis.name} in a tile", as_index(max(span.extent.hi, 1))) for axis, span in (down, across))
    point = corner | {down[0]: down[1].start + row.index, across[0]: across[1].start + word.index}
    storage = storages[reads[0].source.name]
    first, *others = (recombine(storage.address(read.indices).substitute(point)) for read in reads)
    stride, is_contiguous = first.stride(row), word.extent is ONE or first.stride(word) is as_index(len(reads))
    if stride is None or word in stride.vars or not is_nonneg(stride) or not is_contiguous:
        return None
    if any(other - first is not as_index(place) for place, other in enumerate(others, 1)):
        return None
    return Load(storage.buffer, first.substitute({row: ZERO, word: ZERO}), TRUE, None, False), stride
