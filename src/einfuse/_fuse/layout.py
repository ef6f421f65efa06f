"""Chooses the order of each stage's axes in memory.

A contraction puts last the axis along which its register tile is a vector, which makes convolutions channels-last.
Every other stage follows its largest operand, so transposes vanish into addresses. Feeds and results stay row-major.
"""

from dataclasses import dataclass, replace
from math import prod

from einfuse._base.limits import ALIGNMENT
from einfuse._expr.index import ONE, ZERO, Axis, FloorDiv, Index, Mod
from einfuse._expr.scalar import Op, Read, postorder
from einfuse._target.cpu import PAGE
from einfuse._tensor.contraction import Roles, columns_of, contraction_of, epilogue_of
from einfuse._tensor.ir import Decide, Program, Scatter, Stage, Tensor, indices_of, tensor_of
from einfuse._tensor.patterns import consumers_of, estimate, points, switch_axes

_AS_IT_LIES = -1  # in place of a column
_WORTH_TRYING = 1.7  # times the cost of the best column, for a search
_FEW_ROWS = 32
_TERMS_TO_PACK, _TERMS_TO_REORDER = 12, 60  # of a sum, which take as long as doing that to one element
_CLEARLY_LESS = 0.95
_LONGEST_WINDOW = 16  # taps
_PACKING, _REORDERING = 0.3, 0.25  # of a product's time: copying its panels, and storing it in another order
_ROWS_TO_TRANSPOSE = 16  # whose products take as long as transposing their panel
_CONFLICTING_STRIDE = 1024  # rows this many bytes apart share too few sets of the first-level cache


@dataclass(frozen=True)
class Layout:
    """`order` lists the axes from outermost to innermost. `size` includes padding."""

    order: tuple[int, ...]
    strides: tuple[Index, ...]
    size: Index

    @staticmethod
    def of(tensor: Tensor, order: tuple[int, ...], padding: int = 0) -> "Layout":
        strides, size = [ONE] * tensor.rank, ONE
        for axis in reversed(order):
            strides[axis] = size
            size *= tensor.shape[axis] + (padding if axis == order[-1] else 0)
        return Layout(order, tuple(strides), size)


class Layouts:
    """`program` is the one given, with a copy after each result that a contraction cannot write in row-major order."""

    def __init__(self, program: Program, lanes: int, slides_vectors: bool, decide: Decide) -> None:
        self.lanes, self._slides_vectors, self._decide = lanes, slides_vectors, decide
        self.roles: dict[Tensor, Roles] = {}
        self._layouts: dict[Tensor, Layout] = {}
        consumers, results = consumers_of(program.tensors), {output.tensor for output in program.outputs}
        self._final = results | {x for x in program.tensors if epilogue_of(x, consumers[x], in_order=False) in results}
        copies: dict[Tensor, Stage] = {}
        for stage in program.tensors:
            if not isinstance(stage, Stage):
                continue
            order = self._order(stage)
            if stage not in self.roles:
                wanted = _axes_in_words(stage, consumers[stage]) or self._unstrided(stage, order, consumers[stage])
                order = tuple(sorted(order, key=wanted.__contains__))
            if stage in results and (stage in self.roles or switch_axes(stage)) and order[-1] != stage.rank - 1:
                copies[stage] = Stage(stage.name, stage.axes, stage[indices_of(stage.axes)], origins=stage.origins)
            if stage not in results or stage in copies:
                self._layouts[stage] = Layout.of(stage, order, _padding(stage, order, consumers[stage]))
        outputs = [replace(output, tensor=copies.get(output.tensor, output.tensor)) for output in program.outputs]
        self.program = replace(program, outputs=tuple(outputs))

    def __getitem__(self, tensor: Tensor) -> Layout:
        if tensor not in self._layouts:
            self._layouts[tensor] = Layout.of(tensor, tuple(range(tensor.rank)))
        return self._layouts[tensor]

    def stride(self, read: Read, axis: Axis) -> int:
        """Roughly how far the read moves in memory when the axis grows by one."""
        strides = self[tensor_of(read)].strides
        moves = [
            estimate(stride) * (1 if (slope := index.stride(axis)) is None else abs(estimate(slope)))
            for index, stride in zip(read.indices, strides, strict=True)
            if axis in index.vars
        ]
        is_gathered = any(axis in lookup.vars for index in read.indices for lookup in index.lookups)
        return (max if is_gathered else min)(moves, default=0)

    def by_memory(self, stage: Stage, axes: tuple[Axis, ...], ignoring: Axis | None = None) -> list[Axis]:
        """The axes in the order of the stage's largest operand. One that it lacks stays behind its neighbour."""
        reads = [read for read in stage.reads if ignoring not in read.vars]
        if not reads:
            return list(axes)

        def weight(read: Read) -> tuple[int, bool, int]:
            tensor = tensor_of(read)
            covered = sum(axis in read.vars for axis in stage.all_axes)
            return covered, isinstance(tensor, Stage), estimate(tensor.size)

        main = max(reads, key=weight)
        order = sorted((axis for axis in axes if axis in main.vars), key=lambda axis: -self.stride(main, axis))
        for place, axis in enumerate(axes):
            if axis not in main.vars:
                order.insert(order.index(axes[place - 1]) + 1 if place else 0, axis)
        return order

    def reduction_order(self, stage: Stage, column: Axis | None) -> list[Axis]:
        """A contraction's innermost steps are unrolled. A window's would share loads, and spill accumulators."""
        order = self.by_memory(stage, stage.reduce_axes, column)
        if column is not None and len(order) > 1 and order[-1].extent.hi <= _LONGEST_WINDOW:
            subscripts = [index for read in stage.reads for index in read.indices if order[-1] in index.vars]
            if any(not index.vars.isdisjoint(stage.axes) for index in subscripts):
                order[-2:] = order[-1], order[-2]
        return order

    def _order(self, stage: Stage) -> tuple[int, ...]:
        if (roles := self._cheapest_roles(stage)) is None:
            return tuple(map(stage.axes.index, self.by_memory(stage, stage.axes)))
        self.roles[stage], column = roles, stage.axes[roles.column]
        others = self.by_memory(stage, tuple(axis for axis in stage.axes if axis is not column), column)
        if not roles.has_weights and any(stage.shape[row].value is None for row in roles.rows):
            # Tiles and blocks take the last axis of rows. One of a few, as of heads that share keys, repays no packing.
            few = [stage.axes[row] for row in roles.rows if stage.shape[row].hi <= _FEW_ROWS]
            others.sort(key=lambda axis: axis not in few)
        return tuple(map(stage.axes.index, [*others, column]))

    def _unstrided(self, stage: Stage, order: tuple[int, ...], consumers: list[Tensor]) -> set[int]:
        """If costly readers skip along its last axis, another along which they could read whole vectors."""
        if not order or not all(isinstance(x, Stage) and switch_axes(x) for x in consumers):
            return set()
        subscripts = zip(*(read.indices for x in consumers for read in x.reads if read.source is stage), strict=True)
        plain = [axis for axis, indices in enumerate(subscripts) if all(isinstance(x.atom, Axis) for x in indices)]
        return (
            set()
            if order[-1] in plain
            else set([x for x in order if x in plain and estimate(stage.shape[x], 1) >= self.lanes][-1:])
        )

    def _cheapest_roles(self, stage: Stage) -> Roles | None:
        """If this is a contraction with enough reuse to pay for packing, with the column that makes the best vector."""
        if (found := contraction_of(stage)) is None:
            return None

        def cost(roles: Roles) -> float:
            """As a multiple of the product's own time."""
            axis = stage.axes[roles.column]
            extent, rows = max(estimate(axis.extent), 1), prod(estimate(stage.shape[row]) for row in roles.rows)
            waste = -(-extent // self.lanes) * self.lanes / extent
            transposes = any(self.stride(read, axis) != 1 for read in roles.panels)
            packing = 0 if roles.has_weights else _PACKING + transposes * _ROWS_TO_TRANSPOSE / max(rows, 1)
            steps = [
                min(filter(None, (self.stride(read, k) for k in stage.reduce_axes)), default=0)
                for read in roles.streams
            ]
            is_stored_apart = axis is not stage.axes[-1]
            conflicts = any(step and not step * stage.dtype.bytes % PAGE for step in steps) and not found.windows
            return waste + packing + _REORDERING * (is_stored_apart * (1 + (stage in self._final)) + conflicts)

        options = (found.roles(stage.axes.index(axis)) for axis in reversed(found.columns))
        ranked = {roles.column: roles for roles in sorted(filter(None, options), key=cost)}
        if not ranked:
            return None
        # A window can also be a vector along the last axis, where it slides, and then nothing is reordered.
        best, *others = (x for x in ranked if cost(ranked[x]) < _WORTH_TRYING * min(map(cost, ranked.values())))
        columns = (best, *others)
        is_plain = stage.dtype.is_float and found.operands and all(x.dtype is stage.dtype for x in found.operands)
        if self._slides_vectors and is_plain and any(window.axis is stage.axes[-1] for window in found.windows):
            is_better = self._is_better_as_it_lies(stage, ranked[best])
            columns = (*((_AS_IT_LIES, best) if is_better else (best, _AS_IT_LIES)), *others)
        return ranked.get(self._decide("layout", [stage], columns[0], columns) if len(columns) > 1 else columns[0])

    def _is_better_as_it_lies(self, stage: Stage, roles: Roles) -> bool:
        """For a result: whether packing the windows for all its features costs less than reordering it afterwards."""
        last, is_static = stage.axes[-1], points(stage).value is not None
        if not (is_static and stage in self._final and all(self.stride(read, last) <= 2 for read in roles.streams)):
            return False
        features, places, depth = (
            stage.shape[roles.column].hi,
            last.extent.hi,
            points(stage).hi // max(stage.size.hi, 1),
        )
        if not features * places * depth:
            return False
        packed, reordered = (-(-n // self.lanes) * self.lanes / n for n in (places, features))
        return packed + _TERMS_TO_PACK / features < _CLEARLY_LESS * (reordered + _TERMS_TO_REORDER / depth)


def _axes_in_words(stage: Stage, consumers: list[Tensor]) -> set[int]:
    """Those along which neighbours are read as one word, and so should be neighbours in memory."""
    bodies = [x.body for x in consumers if isinstance(x, Stage) and x.reducer and stage.dtype.bytes < 4]
    words = [node.args for node in postorder(bodies) if isinstance(node, Op) and node.name == "word"]
    pairs = [zip(a.indices, b.indices, strict=False) for a, b, *_ in words if a.sources == {stage}]
    return {axis for pair in pairs for axis, (first, second) in enumerate(pair) if first is not second}


def _padding(stage: Stage, order: tuple[int, ...], consumers: list[Tensor]) -> int:
    """A contraction walks several rows at once, which must not fall on the same cache sets."""
    if stage.rank < 2 or (stage.shape[order[-1]] * stage.dtype.bytes) % _CONFLICTING_STRIDE is not ZERO:
        return 0
    if any(isinstance(consumer, Scatter) for consumer in consumers):
        return 0
    subscripts = [read.indices[order[-1]] for consumer in consumers for read in consumer.reads if read.source is stage]
    if any(isinstance(atom, FloorDiv | Mod) for index in subscripts for atom in index.atoms()):
        return 0
    contracted = any(map(columns_of, consumers))
    return ALIGNMENT // stage.dtype.bytes * contracted
