"""Functions that make new arrays, and change types."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfuse._base.errors import UnsupportedError
from einfuse._expr.index import ceil_div, maximum
from einfuse._frontends.python.dispatch import Value, implements, xp
from einfuse._frontends.python.operands import as_array, cast, numpy_type, promoted, tensor_of
from einfuse._frontends.python.sizes import derived, is_whole
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.vocabulary.indexing import positions, where
from einfuse._frontends.python.vocabulary.shapes import (
    at_least_1d,
    broadcast_arrays,
    diagonal,
    ravel,
    reshaped,
    spread,
    view_or_copy,
)


@implements(np.copy)
def copy(a: Value, order: str = "K") -> Tensor:
    result = as_array(tensor_of(a))
    result._is_dense = order == "C" or (order != "F" and result._is_dense)
    return result


@implements(np.array)
def _array(object: Value, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Tensor:
    x = tensor_of(object, dtype)
    if x is not object or x._is_scalar or copy:
        x = xp.copy(x, order)
    elif order in ("C", "F") and not (order == "C" and x._is_dense):
        x = view_or_copy(x, as_array(x))
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


implements(np.asarray, np.asanyarray)(
    lambda a, dtype=None, order="K", *, copy=None: _array(a, dtype, copy=copy, order=order or "K")
)
implements(np.asfortranarray)(lambda a, dtype=None: at_least_1d(_array(a, dtype, copy=None, order="F")))
implements(np.ascontiguousarray)(lambda a, dtype=None: at_least_1d(_array(a, dtype, copy=None, order="C")))


@implements(np.astype)
def _astype(x: Value, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Tensor:
    if not np.can_cast(tensor_of(x).dtype, numpy_type(dtype), casting):
        raise TypeError(f"cannot cast {x.dtype} to {numpy_type(dtype)} by the rule {casting!r}")
    result = _array(x, numpy_type(dtype), copy=copy, order=order)
    return result[()] if isinstance(x, Tensor) and x._is_scalar else result


@implements(np.full)
def full(shape: Value, fill_value: Value, dtype: Any = None, order: str = "C") -> Tensor:
    return copy(spread(tensor_of(fill_value, dtype), shape), order)


@implements(np.full_like)
def _full_like(a: Value, fill_value: Value, dtype: Any = None, order: str = "K", *, shape: Value = None) -> Tensor:
    x = tensor_of(a)
    result = full(x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype)
    result._is_dense = order == "C" or (order != "F" and x._is_dense) or result.ndim < 2
    return result


def _filled(value: int) -> Callable[..., Tensor]:
    return lambda shape, dtype=None, order="C": full(shape, value, np.float64 if dtype is None else dtype, order)


def _filled_like(value: int) -> Callable[..., Tensor]:
    return lambda a, dtype=None, order="K", *, shape=None: _full_like(a, value, dtype, order, shape=shape)


implements(np.zeros, np.empty)(_filled(0))
implements(np.ones)(_filled(1))
implements(np.zeros_like, np.empty_like)(_filled_like(0))
implements(np.ones_like)(_filled_like(1))


@implements(np.arange)
def _arange(start: Value, stop: Value = None, step: Value = 1, dtype: Any = None) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(map(is_whole, (start, stop, step))):
        bounds = [int(x) if is_whole(x) else x._number() if isinstance(x, Tensor) else x for x in (start, stop, step)]
        return tensor_of(np.arange(*bounds, dtype=dtype))
    step = int(step)
    if not step:
        raise ZeroDivisionError("the step is 0")
    count = derived(lambda gap: maximum(ceil_div(gap, abs(step)), 0), stop - start if step > 0 else start - stop)
    return tensor_of(positions(count) * step + start, dtype)


@implements(np.linspace)
def _linspace(start: Value, stop: Value, num: Value = 50, endpoint: bool = True, *, dtype: Any = None) -> Tensor:
    first, last, _ = promoted(start, stop, 1.0)
    if first.dtype.kind in "biu" or (dtype is not None and numpy_type(dtype).kind in "biu"):
        raise UnsupportedError("numpy.linspace cannot be compiled for integers")
    places = reshaped(positions(num), [num, *[1] * max(first.ndim, last.ndim)])
    steps = tensor_of(derived(lambda n: maximum(n - int(endpoint), 1), num), first.dtype)
    # As a difference, which is never fused. The last bit decides which bin a value on an edge falls in.
    values = first - cast(places, first.dtype) * ((first - last) / steps)
    return tensor_of(where((places == num - 1) & (places > 0), last, values) if endpoint else values, dtype)


def _offsets(rows: Value, columns: Value) -> Tensor:
    """Which diagonal each element of a matrix is on."""
    return positions(rows if columns is None else columns) - positions(rows)[:, None]


implements(np.eye)(lambda N, M=None, k=0, dtype=float: tensor_of(_offsets(N, M) == k, dtype))
implements(np.identity)(lambda n, dtype=None: tensor_of(_offsets(n, n) == 0, dtype or float))
implements(np.tri)(lambda N, M=None, k=0, dtype=float: tensor_of(_offsets(N, M) <= k, dtype))


def _triangle(m: Value, keeps: Callable[[Tensor], Tensor]) -> Value:
    x = tensor_of(m)
    return where(keeps(_offsets(x.shape[-min(x.ndim, 2)], x.shape[-1])), x, np.zeros((), x.dtype))


implements(np.tril)(lambda m, k=0: _triangle(m, lambda offsets: offsets <= k))
implements(np.triu)(lambda m, k=0: _triangle(m, lambda offsets: offsets >= k))


@implements(np.diag)
def _diag(v: Value, k: int = 0) -> Value:
    x = tensor_of(v)
    if x.ndim == 2:
        return diagonal(x, k)
    (n,) = x.shape
    row = xp.pad(x, (max(k, 0), max(-k, 0)))
    return where(_offsets(n + abs(k), None) == k, row, np.zeros((), x.dtype))


implements(np.diagflat)(lambda v, k=0: _diag(ravel(v), k))


@implements(np.vander)
def _vandermonde(x: Value, N: Value = None, increasing: bool = False) -> Value:
    x = tensor_of(x)
    x = tensor_of(x, np.promote_types(x.dtype, int))
    powers = x[:, None] ** cast(positions(x.shape[0] if N is None else N), x.dtype)
    return powers if increasing else powers[:, ::-1]


@implements(np.logspace)
def _logspace(start: Value, stop: Value, num: Value = 50, endpoint: bool = True, base: Value = 10.0) -> Value:
    return xp.power(base, _linspace(start, stop, num, endpoint))


@implements(np.meshgrid)
def _meshgrid(*xi: Value, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    axes = {"xy": [1, 0, *range(2, len(xi))] if len(xi) > 1 else [0], "ij": list(range(len(xi)))}[indexing]
    lines = [
        reshaped(x, [x.size if place == axis else 1 for place in range(len(xi))])
        for x, axis in zip(map(ravel, xi), axes, strict=True)
    ]
    return tuple(copy(x, "C") for x in (lines if sparse else broadcast_arrays(*lines)))


@implements(np.indices)
def _indices(dimensions: Sequence[Value], dtype: Any = int) -> Tensor:
    return tensor_of(_meshgrid(*map(positions, dimensions), indexing="ij"), dtype)


def _cosine_window(*weights: float) -> Callable[[Value], Value]:
    def window(M: Value) -> Value:
        angles = math.pi * (2 * positions(M) + 1 - M) / derived(lambda n: maximum(n - 1, 1), M)
        return sum(weight * xp.cos(order * angles) for order, weight in enumerate(weights))

    return window


implements(np.hanning)(_cosine_window(0.5, 0.5))
implements(np.hamming)(_cosine_window(0.54, 0.46))
implements(np.blackman)(_cosine_window(0.42, 0.5, 0.08))
