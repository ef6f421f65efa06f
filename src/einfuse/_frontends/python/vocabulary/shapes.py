"""Functions that give views: a write to one is seen through the others, as in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import ZERO, Index, IndexLike, minimum
from einfuse._frontends.python.dispatch import Value, implements, xp
from einfuse._frontends.python.operands import (
    apply,
    apply_to_parts,
    common_type,
    from_parts,
    is_complex,
    numpy_type,
    operand,
    parts_of,
    tensor_of,
)
from einfuse._frontends.python.sizes import Extent, Size, count_of, is_whole, symbolic
from einfuse._frontends.python.tensor import Tensor, view_of
from einfuse._ops import broadcast, views
from einfuse._ops.builder import Builder
from einfuse._tensor import ir


def extents_in(shape: Value) -> list[Size | Index]:
    return list(map(symbolic, shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape]))


def reshaped(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """Not a view."""
    return apply_to_parts(views.reshape, x, extents_in(shape))


def spread(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """`x` broadcast to `shape`, and not a view."""
    return apply_to_parts(_spread, x, extents_in(shape))


def _spread(g: Builder, x: ir.Tensor, shape: ir.Shape) -> ir.Tensor:
    for extent in shape:
        g.require(extent, "a tensor cannot have an extent of {}", extent)
    broadcast.check_broadcasts_to(g, x.shape, shape)
    if g.resolve(x.shape) == g.resolve(shape):
        return x
    return g.compute("broadcast", shape, lambda i: x[broadcast.subscripts(g, x.shape, shape, i)])


def read_only_view(base: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
    def refuse(*_: Tensor) -> NoReturn:
        raise ProgramError("this view is read-only")

    return view_of(base, read, refuse)


def view_or_copy(base: Tensor, value: Tensor) -> Tensor:
    """For where NumPy's choice depends on strides. It makes no difference unless something is written."""

    def refuse(*_: Tensor) -> NoReturn:
        raise UnsupportedError(
            "NumPy may have made a view or a copy here, and a write would tell them apart; use .copy() to say which"
        )

    writes = base._memory.writes
    return view_of(base, lambda _: value if base._memory.writes == writes else refuse(), refuse)


@implements(np.reshape)
def reshape(a: Value, /, shape: Value, order: str = "C") -> Tensor:
    x, extents = tensor_of(a), extents_in(shape)
    if order == "F":
        return transpose(reshape(x.T, shape[::-1] if isinstance(shape, Sequence) else np.flip(shape)))
    if order != "C" and not x._is_dense:
        raise UnsupportedError(f"the order {order!r} depends on strides, which a tensor does not have")
    if not x._is_dense:
        return view_or_copy(x, apply_to_parts(views.reshape, x, extents))
    return _regrouped(x, views.reshape, extents)


def _regrouped(x: Tensor, operator: Callable[..., ir.Tensor], argument: Any) -> Tensor:
    return view_of(
        x, lambda base: apply_to_parts(operator, base, argument), lambda base, new: reshaped(new, base.shape), True
    )


@implements(np.ravel)
def ravel(a: Value, order: str = "C") -> Tensor:
    x = tensor_of(a)
    return reshape(x, [x.size], order)


@implements(np.squeeze)
def squeeze(a: Value, axis: Value = None) -> Tensor:
    x = tensor_of(a)
    ones = [place for place, n in enumerate(x.shape) if n == 1] if axis is None else normalize_axis_tuple(axis, x.ndim)
    return _regrouped(x, views.squeeze, ones)


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Value) -> Tensor:
    x = tensor_of(a)
    return _regrouped(x, views.unsqueeze, normalize_axis_tuple(axis, x.ndim + np.size(axis)))


def _at_least(added: dict[int, tuple[int, ...]]) -> Callable[..., Value]:
    def function(*arrays: Value) -> Value:
        found = tuple(expand_dims(x, added[x.ndim]) if x.ndim in added else x for x in map(tensor_of, arrays))
        return found[0] if len(found) == 1 else found

    return function


at_least_1d = implements(np.atleast_1d)(_at_least({0: (0,)}))
at_least_2d = implements(np.atleast_2d)(_at_least({0: (0, 1), 1: (0,)}))
at_least_3d = implements(np.atleast_3d)(_at_least({0: (0, 1, 2), 1: (0, 2), 2: (2,)}))


@implements(np.transpose)
def transpose(a: Value, axes: Value = None) -> Tensor:
    x = tensor_of(a)
    order = list(range(x.ndim))[::-1] if axes is None else list(normalize_axis_tuple(axes, x.ndim))
    return view_of(
        x,
        lambda base: apply_to_parts(views.transpose, base, order),
        lambda _, new: apply_to_parts(views.transpose, new, np.argsort(order).tolist()),
        order == sorted(order),
    )


@implements(np.moveaxis)
def moveaxis(a: Value, source: Value, destination: Value) -> Tensor:
    x = tensor_of(a)
    moved = dict(zip(normalize_axis_tuple(destination, x.ndim), normalize_axis_tuple(source, x.ndim), strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@implements(np.rollaxis)
def _rollaxis(a: Value, axis: int, start: int = 0) -> Tensor:
    axis, start = normalize_axis_index(axis, np.ndim(a)), start + np.ndim(a) * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Tensor:
    order = list(range(np.ndim(a)))
    first, second = (normalize_axis_index(axis, len(order)) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def _matrix_transpose(x: Value, /) -> Tensor:
    return swapaxes(x, -1, -2)


@implements(np.flip)
def flip(m: Value, axis: Value = None) -> Tensor:
    x = tensor_of(m)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if place in axes else 1) for place in range(x.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def _rot90(m: Value, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    x = tensor_of(m)[...]
    for _ in range(k % 4):
        x = swapaxes(flip(x, axes[1]), *axes)
    return x


@implements(np.broadcast_to)
def _broadcast_to(array: Value, shape: Value) -> Tensor:
    extents = extents_in(shape)
    return read_only_view(tensor_of(array), lambda base: apply_to_parts(_spread, base, extents))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Value) -> tuple[Tensor, ...]:
    tensors = list(map(tensor_of, args))
    shape = apply(_joint_shape, [parts_of(x)[0] for x in tensors]).shape
    return tuple(_broadcast_to(x, shape) for x in tensors)


def _joint_shape(g: Builder, tensors: Sequence[ir.Tensor]) -> ir.Tensor:
    return ir.Tensor("shape", broadcast.broadcast_shapes(g, *(x.shape for x in tensors)), DType.BOOL)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_windows(x: Value, window_shape: Value, axis: Value = None) -> Tensor:
    x, window = tensor_of(x), extents_in(window_shape)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    return read_only_view(x, lambda base: apply_to_parts(_windows, base, list(zip(axes, window, strict=True))))


def _windows(g: Builder, x: ir.Tensor, windows: Sequence[tuple[int, Index]]) -> ir.Tensor:
    shape = list(x.shape)
    for axis, length in windows:
        for room in (length, shape[axis] - length):
            g.require(room, "a window of {} does not fit in an axis of {}", length, shape[axis])
        shape[axis] -= length - 1

    def source(i: ir.Shape) -> list[IndexLike]:
        taps = list(zip(windows, i[x.rank :], strict=True))
        return [i[a] + sum((tap for (axis, _), tap in taps if axis == a), ZERO) for a in range(x.rank)]

    return g.compute("windows", [*shape, *(length for _, length in windows)], lambda i: x[source(i)])


@implements(np.diagonal)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    def read(base: Tensor) -> Tensor:
        return apply_to_parts(
            _diagonal, moveaxis(base, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
        )

    return read_only_view(tensor_of(a), read)


def _diagonal(g: Builder, x: ir.Tensor) -> ir.Tensor:
    return g.compute("diagonal", [*x.shape[:-2], minimum(*x.shape[-2:])], lambda i: x[(*i, i[-1])])


def _part(z: Tensor, place: int) -> Tensor:
    def write(base: Tensor, new: Tensor) -> Tensor:
        return from_parts(*(new if at == place else part for at, part in enumerate(parts_of(base))))

    view = view_of(z, lambda base: parts_of(base)[place], write)
    view._is_scalar, view._is_weak = z._is_scalar, z._is_weak
    return view


@implements(np.real)
def _real(val: Value) -> Tensor:
    return _part(x, 0) if is_complex(x := tensor_of(val)) else x


@implements(np.imag)
def _imag(val: Value) -> Tensor:
    return _part(x, 1) if is_complex(x := tensor_of(val)) else read_only_view(x, xp.zeros_like)


@implements(np.ndarray.view)
def _view(x: Tensor, dtype: Any = None) -> Tensor:
    if dtype is None:
        return x[...]
    wanted = numpy_type(dtype)
    if wanted.itemsize != x.itemsize or "b" in (wanted.kind, x.dtype.kind):
        raise UnsupportedError(f"{x.dtype} can be viewed only as a number of the same width, not as {wanted}")
    return view_of(
        x, lambda base: apply(_bits, base, DType.of(wanted)), lambda base, new: apply(_bits, new, DType.of(base.dtype))
    )


def _bits(g: Builder, x: ir.Tensor, dtype: DType) -> ir.Tensor:
    return x if x.dtype is dtype else g.compute("view", x.shape, lambda i: build.bitcast(x[i], dtype))


implements(np.shape)(lambda a: tensor_of(a).shape)
implements(np.ndim)(lambda a: tensor_of(a).ndim)
implements(np.iscomplexobj)(lambda x: is_complex(tensor_of(x)))
implements(np.isrealobj)(lambda x: not is_complex(tensor_of(x)))
implements(np.isscalar)(lambda element: is_whole(element) or getattr(element, "_is_scalar", False))


@implements(np.size)
def _size(a: Value, axis: int | None = None) -> Extent:
    shape = tensor_of(a).shape
    return count_of(shape if axis is None else [shape[axis]])


@implements(np.result_type)
def _result_type(*arrays_and_dtypes: Value) -> np.dtype[Any]:
    values = [np.zeros(0, x) if isinstance(x, np.dtype | type | str) else x for x in arrays_and_dtypes]
    return common_type(*map(operand, values))
