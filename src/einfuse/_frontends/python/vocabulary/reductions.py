"""Reductions and scans."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr.index import minimum, product
from einfuse._frontends.python.dispatch import Value, implements, xp
from einfuse._frontends.python.operands import (
    apply,
    apply_to_parts,
    cast,
    inexact,
    insisting,
    is_complex,
    is_float,
    numpy_type,
    parts_of,
    tensor_of,
)
from einfuse._frontends.python.sizes import count_of
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.vocabulary.shapes import ravel, reshaped, spread
from einfuse._ops import reductions, scans, views
from einfuse._ops.builder import Builder
from einfuse._tensor import ir
from einfuse._tensor.ir import Reducer

_REDUCERS = {
    "add": Reducer.SUM, "multiply": Reducer.PRODUCT, "maximum": Reducer.MAX, "minimum": Reducer.MIN,
    "logical_and": Reducer.ALL, "logical_or": Reducer.ANY, "bitwise_or": Reducer.ANY,
}  # fmt: skip
_ON_BOOLS = {Reducer.SUM: Reducer.ANY, Reducer.MAX: Reducer.ANY, Reducer.PRODUCT: Reducer.ALL, Reducer.MIN: Reducer.ALL}
_SINGLE = np.dtype(np.float32)


def axes_in(x: Tensor, axis: Value) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _prepared(ufunc: np.ufunc, a: Value, dtype: Any) -> tuple[Tensor, Reducer]:
    """The operand in the type of the result."""
    x, name = tensor_of(a), ufunc.__name__
    if name not in _REDUCERS or (is_complex(x) and name not in ("add", "logical_and", "logical_or")):
        raise UnsupportedError(f"reducing {x.dtype} with numpy.{name} cannot be compiled")
    if dtype is None:
        dtype = x.dtype if is_float(x) and not name.startswith("logical") else ufunc.reduce(np.ones(1, x.dtype)).dtype
    x = cast(x, numpy_type(dtype))
    return x, _ON_BOOLS.get(_REDUCERS[name], _REDUCERS[name]) if x.dtype.kind == "b" else _REDUCERS[name]


def reduce(
    ufunc: Any,
    a: Value,
    axis: Value = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Value = None,
    where: Value = True,
) -> Value:
    if ufunc in (np.fmax, np.fmin):
        return _nan_extreme(np.maximum if ufunc is np.fmax else np.minimum, a, axis, keepdims=keepdims)
    if ufunc is np.logaddexp and dtype is None and initial is None and where is True:
        x = inexact(a)
        return apply(_log_sum_exp, x, axes_in(x, axis), keepdims)
    x, reducer = _prepared(ufunc, a, dtype)
    needs_terms = ufunc.identity is None and initial is None
    if where is not True:
        if needs_terms:
            raise ProgramError(f"a {ufunc.__name__} with `where` needs `initial`")
        x = xp.where(
            spread(tensor_of(where), x.shape),
            x,
            tensor_of(ufunc.identity if ufunc.identity is not None else initial, x.dtype),
        )
    result = apply_to_parts(_reduce, x, axes_in(x, axis), reducer, keepdims, needs_terms)
    return result if initial is None else ufunc(result, tensor_of(initial, x.dtype))


def _reduce(
    g: Builder, x: ir.Tensor, axes: Sequence[int], reducer: Reducer, keepdims: bool, needs_terms: bool
) -> ir.Tensor:
    if needs_terms:
        terms = product(minimum(x.shape[axis], 1) for axis in axes)
        g.require(terms - 1, "there is no greatest or least of no elements")
    result = reductions.reduce(g, x, axes, reducer)
    return result if keepdims else views.squeeze(g, result, axes)


def _log_sum_exp(g: Builder, x: ir.Tensor, axes: Sequence[int], keepdims: bool) -> ir.Tensor:
    result = reductions.log_sum_exp(g, x, axes)
    return result if keepdims else views.squeeze(g, result, axes)


def accumulate(ufunc: np.ufunc, a: Value, axis: int = 0, dtype: Any = None) -> Tensor:
    x, reducer = _prepared(ufunc, a, dtype)
    return apply_to_parts(scans.cumulative, x, normalize_axis_index(axis, x.ndim), reducer, False, False)


def _typed(ufunc: np.ufunc, prepare: Callable[[Value], Value] = tensor_of) -> Callable[..., Value]:
    return lambda a, axis=None, dtype=None, **options: reduce(ufunc, prepare(a), axis, dtype, **options)


def _untyped(ufunc: np.ufunc) -> Callable[..., Value]:
    return lambda a, axis=None, **options: reduce(ufunc, a, axis, **options)


def _scan(ufunc: np.ufunc, prepare: Callable[[Value], Value] = tensor_of) -> Callable[..., Value]:
    return lambda a, axis=None, dtype=None: accumulate(
        ufunc, prepare(ravel(a) if axis is None else a), axis or 0, dtype
    )


def _without_nan(fill: float) -> Callable[[Value], Value]:
    return lambda a: xp.where(xp.isnan(x), fill, x) if (x := tensor_of(a)).dtype.kind not in "biu" else x


total = implements(np.sum)(_typed(np.add))
implements(np.prod)(_typed(np.multiply))
implements(np.nansum)(_typed(np.add, _without_nan(0)))
implements(np.nanprod)(_typed(np.multiply, _without_nan(1)))
implements(np.max, np.amax)(_untyped(np.maximum))
implements(np.min, np.amin)(_untyped(np.minimum))
implements(np.all)(_untyped(np.logical_and))
implements(np.any)(_untyped(np.logical_or))
implements(np.cumsum)(_scan(np.add))
implements(np.cumprod)(_scan(np.multiply))
implements(np.nancumsum)(_scan(np.add, _without_nan(0)))
implements(np.nancumprod)(_scan(np.multiply, _without_nan(1)))
implements(np.nanmax)(lambda a, axis=None, *, keepdims=False: _nan_extreme(np.maximum, a, axis, keepdims))
implements(np.nanmin)(lambda a, axis=None, *, keepdims=False: _nan_extreme(np.minimum, a, axis, keepdims))
implements(np.count_nonzero)(lambda a, axis=None, *, keepdims=False: total(tensor_of(a, bool), axis, keepdims=keepdims))


def _nan_extreme(ufunc: np.ufunc, a: Value, axis: Value, keepdims: bool) -> Value:
    x = tensor_of(a)
    best = reduce(ufunc, _without_nan(-math.inf if ufunc is np.maximum else math.inf)(x), axis, keepdims=keepdims)
    return xp.where(xp.isnan(x).all(axis, keepdims=keepdims), math.nan, best)[()] if is_float(x) else best


@implements(np.ptp)
def _peak_to_peak(a: Value, axis: Value = None, *, keepdims: bool = False) -> Value:
    return xp.max(a, axis, keepdims=keepdims) - xp.min(a, axis, keepdims=keepdims)


def _widened(a: Value, dtype: Any) -> tuple[Tensor, np.dtype[Any]]:
    """The terms of a mean in the type that they are summed in, and the type of the result."""
    x = inexact(a) if dtype is None else tensor_of(a, dtype)
    return cast(x, _SINGLE) if is_float(x) and x.itemsize == 2 else x, x.dtype


def _counted(x: Tensor, axis: Value, keepdims: bool, where: Value) -> Value:
    if where is True:
        return count_of(x.shape[place] for place in axes_in(x, axis))
    return total(spread(tensor_of(where), x.shape), axis, parts_of(x)[0].dtype, keepdims=keepdims)


@implements(np.mean)
def mean(a: Value, axis: Value = None, dtype: Any = None, *, keepdims: bool = False, where: Value = True) -> Value:
    x, result = _widened(a, dtype)
    return cast(total(x, axis, x.dtype, keepdims=keepdims, where=where) / _counted(x, axis, keepdims, where), result)


@implements(np.var)
def variance(
    a: Value, axis: Value = None, dtype: Any = None, *, ddof: Value = 0, keepdims: bool = False, where: Value = True
) -> Value:
    x, result = _widened(a, dtype)
    squares = [xp.square(part) for part in parts_of(x - mean(x, axis, keepdims=True, where=where))]
    sums = total(sum(squares[1:], squares[0]), axis, keepdims=keepdims, where=where)
    freedom = xp.maximum(tensor_of(_counted(x, axis, keepdims, where) - ddof, sums.dtype), 0)
    return sums / freedom if is_complex(x) else cast(sums / freedom, result)


def _skipping_nan(function: Callable[..., Value]) -> Callable[..., Value]:
    def skipping(a: Value, *args: Value, where: Value = True, **options: Any) -> Value:
        return function(a, *args, where=~xp.isnan(tensor_of(a)) & where, **options)

    return skipping


deviation = implements(np.std)(lambda *args, **options: xp.sqrt(variance(*args, **options)))
implements(np.nanmean)(_skipping_nan(mean))
implements(np.nanvar)(_skipping_nan(variance))
implements(np.nanstd)(_skipping_nan(deviation))


@implements(np.average)
def _average(a: Value, axis: Value = None, weights: Value = None, *, keepdims: bool = False) -> Value:
    x = tensor_of(a)
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    dtype = xp.result_type(inexact(x), tensor_of(weights))
    w = tensor_of(weights, dtype)
    if w.ndim != x.ndim:
        if w.ndim != 1 or not isinstance(axis, int):
            raise UnsupportedError("weights must have the shape of the array, or that of one axis that is named")
        w = reshaped(w, [x.shape[axis], *[1] * (x.ndim - 1 - normalize_axis_index(axis, x.ndim))])
    return total(x * w, axis, keepdims=keepdims) / total(spread(w, x.shape), axis, keepdims=keepdims)


def _place_of(reducer: Reducer) -> Callable[..., Tensor]:
    def place(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        x = tensor_of(a)
        axes = axes_in(x, axis)
        found = apply(
            reductions.arg_extreme, ravel(x) if axis is None else x, 0 if axis is None else axes[0], reducer, False
        )
        return reshaped(found, [1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes])

    return place


implements(np.argmax)(_place_of(Reducer.MAX))
implements(np.argmin)(_place_of(Reducer.MIN))


def _place_past_nan(reducer: Reducer, fill: float) -> Callable[..., Tensor]:
    def place(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        found = _place_of(reducer)(_without_nan(fill)(a), axis, keepdims=keepdims)
        return insisting(found, ~xp.isnan(tensor_of(a)).all(axis), "a slice holds nothing but NaN")

    return place


implements(np.nanargmax)(_place_past_nan(Reducer.MAX, -math.inf))
implements(np.nanargmin)(_place_past_nan(Reducer.MIN, math.inf))


@implements(np.linalg.norm)
def _norm(x: Value, ord: Value = None, axis: Value = None, keepdims: bool = False) -> Value:
    x = inexact(x)
    axes = axes_in(x, axis)
    if ord is None or ord == {1: 2, 2: "fro"}.get(len(axes)):
        squares = [xp.square(part) for part in parts_of(x)]
        return xp.sqrt(total(sum(squares[1:], squares[0]), axes, keepdims=keepdims))
    sizes = abs(x)
    if len(axes) != 1:
        if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
            raise UnsupportedError(f"the norm of order {ord} of a matrix cannot be compiled")
        sums = total(sizes, axes[abs(ord) != 1], keepdims=True)
        return (sums.max if ord > 0 else sums.min)(axes, keepdims=keepdims)
    if ord in (math.inf, -math.inf):
        return (sizes.max if ord > 0 else sizes.min)(axes, keepdims=keepdims)
    if ord == 0:
        return total(sizes != 0, axes, sizes.dtype, keepdims=keepdims)
    return total(sizes ** float(ord), axes, keepdims=keepdims) ** (1 / float(ord))


implements(np.linalg.matrix_norm)(lambda x, /, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims))


@implements(np.linalg.vector_norm)
def _vector_norm(x: Value, /, *, axis: int | None = None, keepdims: bool = False, ord: Value = 2) -> Value:
    if axis is None:
        return reshaped(_norm(ravel(x), ord), [1] * np.ndim(x) * keepdims)
    return _norm(x, ord, operator.index(axis), keepdims)
