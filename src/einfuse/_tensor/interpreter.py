"""Runs the tensor IR in NumPy. It is the reference that compiled code is tested against, and it folds constants.

An expression is evaluated on a grid with one dimension for each axis. A read out of range is an error unless a `When`
around it rules that point out. Half-precision sums are taken in float32.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import CompilerError, InputError
from einfuse._expr.index import Atom, Axis, Binary, FloorDiv, Index, Min, Mod, Size, Var
from einfuse._expr.operators import OPERATORS, joined
from einfuse._expr.scalar import Const, Expr, IndexValue, Lookup, NonNeg, Op, Read, When, postorder
from einfuse._tensor.control import Branch, Key, Outcome, Recurrence
from einfuse._tensor.ir import Constant, Output, Program, Reducer, Scatter, Stage, Tensor, ancestors, tensor_of

_GRID_POINTS = 1 << 24  # larger reductions are taken in slices


def interpret(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The program's outputs for these feeds."""
    arrays = [np.asarray(feeds[tensor.name]) for tensor in program.inputs]
    sizes: dict[Var, int] = {}
    for feed, array in zip(program.inputs, arrays, strict=True):
        for extent, actual in zip(feed.shape, array.shape, strict=True):
            if isinstance(extent.atom, Size):
                sizes.setdefault(extent.atom, actual)
    return dict(zip((output.name for output in program.outputs), _run(program, arrays, sizes), strict=True))


def _run(program: Program, arrays: Sequence[Array], outer_sizes: Mapping[Var, int]) -> list[Array]:
    values: dict[Tensor, Any] = dict(zip(program.inputs, arrays, strict=True))
    sizes, guards = dict(outer_sizes), list(program.guards)

    def value(root: Tensor) -> Any:
        for guard in [guard for guard in guards if guard.nonneg.vars.issubset(sizes)]:
            guards.remove(guard)
            if guard.nonneg.evaluate(sizes.__getitem__) < 0:
                raise InputError(guard.complaint(sizes.__getitem__))
        for tensor in ancestors([root], values.__contains__):
            if tensor not in values:
                values[tensor] = _by_kind(tensor, values, sizes)
        return values[root]

    for measure in program.measures:
        array = value(measure.tensor)
        sizes[measure.size] = int(array) if measure.axis is None else array.shape[measure.axis]

    def result(output: Output) -> Array:
        array, shape = np.array(value(output.tensor)), [n.evaluate(sizes.__getitem__) for n in output.shape]
        return array.reshape(shape[len(shape) - output.rank.evaluate(sizes.__getitem__) :] if output.rank else shape)

    return list(map(result, program.outputs))


def _by_kind(tensor: Tensor, values: Mapping[Tensor, Any], sizes: Mapping[Var, int]) -> Any:
    operands = [values[operand] for operand in tensor.operands]
    match tensor:
        case Key():
            return np.random.default_rng(tensor.seed).integers(2**64, size=(), dtype=np.uint64)
        case Outcome():
            return operands[0][tensor.place]
        case Branch(bodies=(then, otherwise)):
            if tensor.count.evaluate(sizes.__getitem__):
                return _run(then, operands[: len(then.inputs)], sizes)
            return _run(otherwise, operands[len(then.inputs) :], sizes)
        case Recurrence():
            return _loop(tensor, operands, sizes)
    return evaluate(tensor, values, sizes)


def _loop(loop: Recurrence, operands: list[Array], sizes: Mapping[Var, int]) -> list[Array]:
    (body,), count = loop.bodies, loop.states
    states, trips = operands[:count], list[list[Array]]()
    while len(trips) < loop.count.evaluate(sizes.__getitem__) and (not loop.is_conditional or states[0]):
        results = _run(body, [np.array(len(trips)), *states, *operands[count:]], sizes)
        states = results[:count]
        trips.append(results[count:])
    if trips:
        return [*states, *map(np.stack, zip(*trips, strict=True))]
    shapes = [[n.evaluate(sizes.__getitem__) if n.vars.issubset(sizes) else 0 for n in x.shape] for x in body.outputs]
    return (
        states
        + [np.empty([0, *shape], x.tensor.dtype.numpy) for shape, x in zip(shapes, body.outputs, strict=True)][count:]
    )


def evaluate(tensor: Tensor, values: Mapping[Tensor, Array], sizes: Mapping[Var, int]) -> Array:
    """One tensor, given those of its operands that are not constants. The result may be a read-only view."""
    if isinstance(tensor, Constant):
        return tensor.array
    with np.errstate(all="ignore"):
        if isinstance(tensor, Scatter):
            return _scatter(tensor, values, sizes)
        assert isinstance(tensor, Stage)
        ranges = {axis: range(max(axis.extent.evaluate(sizes.__getitem__), 0)) for axis in tensor.all_axes}
        if tensor.reducer is None:
            return _Grid(ranges, values, sizes).whole(tensor.body)
        return _reduce(tensor, ranges, values, sizes)


def evaluate_part(value: Expr, ranges: Mapping[Axis, range]) -> Array:
    """A value that reads only constants, with a dimension for each of these ranges of its axes."""
    with np.errstate(all="ignore"):
        return _Grid(ranges, {}, {}).whole(value)


def _reduce(stage: Stage, ranges: dict[Axis, range], values: Mapping[Tensor, Array], sizes: Mapping[Var, int]) -> Array:
    assert stage.reducer is not None
    if stage.reducer is Reducer.SCALED_SUM:
        return _scaled_sum(_Grid(ranges, values, sizes).whole(stage.body), stage.rank)
    combine: Any = OPERATORS[stage.reducer.value].compute
    identity = stage.reducer.identity(stage.dtype)
    assert isinstance(identity, Const)
    wide = stage.dtype.accumulator.numpy
    total = np.full([len(ranges[axis]) for axis in stage.axes], identity.value, wide)
    room, slices = _GRID_POINTS // max(total.size, 1), []
    for axis in reversed(stage.reduce_axes):
        length = max(min(room, len(ranges[axis])), 1)
        slices.append([(axis, ranges[axis][start : start + length]) for start in ranges[axis][::length]])
        room //= length
    for choice in itertools.product(*slices):
        terms = _Grid(ranges | dict(choice), values, sizes).whole(stage.body)
        total = combine(total, combine.reduce(terms, tuple(range(stage.rank, terms.ndim)), wide))
    return np.asarray(total, stage.dtype.numpy)


def _scaled_sum(pairs: Array, rank: int) -> Array:
    tops, sums = (x.astype(np.uint32).view(np.float32) for x in (pairs >> 32, pairs))
    over = tuple(range(rank, pairs.ndim))
    top = tops.max(over, keepdims=True, initial=np.finfo(np.float32).min)
    parts = (top.reshape(pairs.shape[:rank]), (sums * np.exp(tops - top)).sum(over))
    high, low = (np.asarray(x, np.float32).view(np.uint32).astype(np.uint64) for x in parts)
    return np.asarray(high << 32 | low)


def _scatter(scatter: Scatter, values: Mapping[Tensor, Array], sizes: Mapping[Var, int]) -> Array:
    grid = _Grid({axis: range(axis.extent.evaluate(sizes.__getitem__)) for axis in scatter.axes}, values, sizes)
    result = np.array(grid.array_of(scatter.base))
    if math.prod(grid.shape):
        position = tuple(np.broadcast_to(grid.index(index), grid.shape) for index in scatter.position)
        if scatter.reducer is None:
            result[position] = grid.whole(scatter.value)
        else:
            combine: Any = OPERATORS[scatter.reducer.value].compute
            combine.at(result, position, grid.whole(scatter.value))
    return result


class _Grid:
    """Evaluates expressions at every point of `ranges`; only the points where `live` holds must be in range."""

    def __init__(
        self,
        ranges: Mapping[Axis, range],
        values: Mapping[Tensor, Array],
        sizes: Mapping[Var, int],
        live: Array | None = None,
    ) -> None:
        self.ranges, self.values, self.sizes, self.live = ranges, values, sizes, live
        self.shape = tuple(map(len, ranges.values()))
        self._done: dict[Expr, Array] = {}

    def array_of(self, tensor: Tensor) -> Array:
        return tensor.array if isinstance(tensor, Constant) else self.values[tensor]

    def whole(self, expr: Expr) -> Array:
        if not math.prod(self.shape):
            return np.empty(self.shape, expr.dtype.numpy)
        value = self.expr(expr)
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def expr(self, root: Expr) -> Array:
        for node in postorder([root], lambda node: node.args[: 1 if isinstance(node, When) else None], self._done):
            self._done[node] = np.asarray(self._node(node), node.dtype.numpy)
        return self._done[root]

    def index(self, index: Index) -> Array:
        def wrapped(number: int) -> Array:
            return np.asarray(number % 2**64, np.uint64).astype(np.int64)

        total = wrapped(index.offset)
        for monomial, coefficient in index.terms:
            term = wrapped(coefficient)
            for atom in monomial:
                term = term * self._atom(atom)
            total = total + term
        return total

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Axis):
            span = self.ranges[atom]
            return np.arange(span.start, span.stop).reshape([-1 if axis is atom else 1 for axis in self.ranges])
        if isinstance(atom, Var):
            return self.sizes[atom]
        if isinstance(atom, Lookup):
            value, extent = self.expr(atom.value), int(self.index(atom.extent))
            outside = self._outside(value, extent)
            if outside is not None:
                raise InputError(f"index {outside} is out of range for an axis of {extent}")
            return value
        assert isinstance(atom, Binary)
        a, b = self.index(atom.a), self.index(atom.b)
        if isinstance(atom, FloorDiv | Mod):
            return np.divmod(a, np.maximum(b, 1))[isinstance(atom, Mod)]
        return np.minimum(a, b) if isinstance(atom, Min) else np.maximum(a, b)

    def _outside(self, position: Array, extent: int) -> int | None:
        """A live value of `position` that is not in `range(extent)`, if there is one."""
        bad = (position < 0) | (position >= extent)
        if self.live is not None and bad.any():
            bad = bad & self.live
        return int(np.broadcast_to(position, bad.shape)[bad].flat[0]) if bad.any() else None

    def _node(self, node: Expr) -> Any:
        match node:
            case Const():
                return node.value
            case IndexValue():
                return self.index(node.index)
            case NonNeg():
                return self.index(node.index) >= 0
            case Read():
                return self._read(tensor_of(node), node.indices)
            case When():
                condition = self._done[node.args[0]]
                return np.where(condition, self._side(node.args[1], condition), self._side(node.args[2], ~condition))
        assert isinstance(node, Op)
        args = [self._done[arg] for arg in node.args]
        match node.name:
            case "cast":
                return args[0].astype(node.dtype.numpy)
            case "bitcast":
                return args[0].view(node.dtype.numpy)
            case "select":
                return np.where(*args)
            case "word":
                return joined(*args)
            case "wanted" | "skippable":
                return args[1]
        if node.dtype.is_half:
            args = [arg.astype(np.float32) for arg in args]
        return OPERATORS[node.name].compute(*args)

    def _side(self, expr: Expr, condition: Array) -> Array:
        live = condition if self.live is None else condition & self.live
        if not live.any():
            return np.zeros((), expr.dtype.numpy)
        return _Grid(self.ranges, self.values, self.sizes, live).expr(expr)

    def _read(self, tensor: Tensor, indices: Sequence[Index]) -> Any:
        array = self.array_of(tensor)
        view = self._strided_view(array, indices)
        if view is not None:
            return view
        position = [self.index(index) for index in indices]
        for axis, (subscript, extent) in enumerate(zip(position, array.shape, strict=True)):
            outside = self._outside(subscript, extent)
            if outside is not None:
                raise CompilerError(f"{tensor.name} is read at {outside} on axis {axis}, whose extent is {extent}")
        return array[tuple(np.clip(subscript, 0, n - 1) for subscript, n in zip(position, array.shape, strict=True))]

    def _strided_view(self, array: Array, indices: Sequence[Index]) -> Array | None:
        """An affine read that is in range everywhere needs no copy, which matters when weights are rearranged."""
        corner: list[Any] = []
        strides = dict.fromkeys(self.ranges, 0)
        for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
            first = lo = hi = index.offset
            for monomial, coefficient in index.terms:
                axis = monomial[0]
                if len(monomial) > 1 or not isinstance(axis, Axis):
                    return None
                ends = (coefficient * self.ranges[axis][0], coefficient * self.ranges[axis][-1])
                first, lo, hi = first + ends[0], lo + min(ends), hi + max(ends)
                strides[axis] += coefficient * stride
            if lo < 0 or hi >= extent:
                return None
            corner.append(slice(first, None))
        shape = [length if stride else 1 for length, stride in zip(self.shape, strides.values(), strict=True)]
        return np.lib.stride_tricks.as_strided(array[(*corner, ...)], shape, list(strides.values()), writeable=False)
