"""Functions that are a few ufuncs and slices."""

import math
from typing import Any

import numpy as np

from einfuse._base.errors import UnsupportedError
from einfuse._frontends.python.dispatch import Value, call, implements, xp
from einfuse._frontends.python.operands import as_array, from_parts, inexact, is_complex, operand, parts_of, tensor_of
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.vocabulary.indexing import where
from einfuse._frontends.python.vocabulary.joins import along, concatenate
from einfuse._frontends.python.vocabulary.reductions import axes_in
from einfuse._frontends.python.vocabulary.shapes import moveaxis, ravel, spread


@implements(np.clip)
def _clip(a: Value, a_min: Value = None, a_max: Value = None, *, min: Value = None, max: Value = None) -> Value:
    x = tensor_of(a)
    result = xp.copy(x)[()] if not x.ndim else xp.copy(x)
    for ufunc, bound in ((xp.maximum, min if a_min is None else a_min), (xp.minimum, max if a_max is None else a_max)):
        if type(bound) is int and x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype)
            bound = None if (bound < limits.min if ufunc is np.maximum else bound > limits.max) else bound
        result = result if bound is None else ufunc(result, bound)
    return result


@implements(np.round, np.around)
def _round(a: Value, decimals: int = 0) -> Value:
    x, scale = tensor_of(a), 10.0 ** abs(decimals)
    if x.dtype.kind in "iu":
        return +x if decimals >= 0 else (xp.rint(x / scale) * scale).astype(x.dtype)
    return xp.rint(x * scale) / scale if decimals >= 0 else xp.rint(x / scale) * scale


implements(np.fix)(lambda x: xp.trunc(x))
implements(np.isreal)(lambda x: xp.imag(x) == 0)
implements(np.iscomplex)(lambda x: xp.imag(x) != 0)
implements(np.isposinf)(lambda x: tensor_of(x) == math.inf)
implements(np.isneginf)(lambda x: tensor_of(x) == -math.inf)


@implements(np.nan_to_num)
def _nan_to_num(x: Value, copy: bool = True, nan: Value = 0.0, posinf: Value = None, neginf: Value = None) -> Value:
    x = tensor_of(x)
    if not copy and not x._is_scalar:
        x[...] = _nan_to_num(x, True, nan, posinf, neginf)
        return x
    if is_complex(x):
        return from_parts(*(_nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in parts_of(x)))
    if x.dtype.kind in "biu":
        return x.copy()
    largest = np.finfo(x.dtype).max
    cases = {math.inf: largest if posinf is None else posinf, -math.inf: -largest if neginf is None else neginf}
    result = where(xp.isnan(x), tensor_of(nan, x.dtype), x)
    for value, replacement in cases.items():
        result = where(x == value, tensor_of(replacement, x.dtype), result)
    return result if x.ndim else result[()]


@implements(np.isclose)
def _is_close(a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8, equal_nan: bool = False) -> Value:
    x, y = operand(a), operand(b)
    y = inexact(y) if isinstance(y, Tensor) else y
    close = (abs(x - y) <= atol + rtol * abs(y)) & xp.isfinite(y) | (x == y)
    return close | xp.isnan(x) & xp.isnan(y) if equal_nan else close


implements(np.allclose)(lambda *args, **options: _is_close(*args, **options).all())


@implements(np.array_equal)
def _array_equal(a1: Value, a2: Value, equal_nan: bool = False) -> Value:
    x, y = tensor_of(a1), tensor_of(a2)
    return x.shape == y.shape and call(bool, ((x == y) | xp.isnan(x) & xp.isnan(y) & equal_nan).all())


@implements(np.angle)
def _angle(z: Value, deg: bool = False) -> Value:
    x, y = parts_of(z) if is_complex(z := tensor_of(z)) else (z, 0)
    return xp.arctan2(y, x) * (180 / math.pi if deg else 1)


@implements(np.sinc)
def _sinc(x: Value) -> Value:
    angle = math.pi * tensor_of(x)
    result = where(angle == 0, 1, xp.sin(angle) / angle)
    return result if result.ndim else result[()]


@implements(np.polyval)
def _polyval(p: Value, x: Value) -> Value:
    at = as_array(tensor_of(x))
    result = xp.zeros_like(at)
    for coefficient in tensor_of(p):
        result = result * at + coefficient
    return result


@implements(np.diff)
def _diff(a: Value, n: int = 1, axis: int = -1, prepend: Value = None, append: Value = None) -> Tensor:
    x = tensor_of(a)
    if n and (prepend is not None or append is not None):
        edge = list(x.shape)
        edge[axis] = 1
        pieces = [tensor_of(piece) for piece in (prepend, x, append) if piece is not None]
        x = concatenate([piece if piece.ndim else spread(piece, edge) for piece in pieces], axis)
    for _ in range(n):
        later, earlier = along(x, axis, 1, None), along(x, axis, None, -1)
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


@implements(np.ediff1d)
def _ediff1d(ary: Value, to_end: Value = None, to_begin: Value = None) -> Tensor:
    steps = _diff(ravel(ary))
    return concatenate([x for x in (to_begin, steps, to_end) if x is not None], None, dtype=steps.dtype)


@implements(np.unwrap)
def _unwrap(p: Value, discont: Value = None, axis: int = -1, *, period: Value = 2 * math.pi) -> Value:
    x, half = tensor_of(p), period / 2
    steps = _diff(x, axis=axis)
    if xp.result_type(x, period).kind != "f":
        raise UnsupportedError("only floats can be unwrapped")
    wrapped = (steps + half) % period - half
    wrapped = where((wrapped == -half) & (steps > 0), half, wrapped)
    turns = where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    return concatenate([along(x, axis, None, 1), along(x, axis, 1, None) + turns.cumsum(axis)], axis)


def _slopes(u: Tensor, spacing: Value, edge_order: int) -> list[Tensor]:
    """Along the first axis: at the start, inside and at the end. `spacing` is a step, or the coordinates."""
    if np.ndim(spacing):
        h = _diff(inexact(spacing))[(..., *[None] * (u.ndim - 1))]
        d = _diff(u, axis=0) / h
        inside = (h[1:] * d[:-1] + h[:-1] * d[1:]) / (h[1:] + h[:-1])
    else:
        d, inside = _diff(u, axis=0) / spacing, (u[2:] - u[:-2]) / (2.0 * spacing)
    # The slope of a parabola is linear, and a difference is the slope midway.
    first, last = (d[end] if edge_order == 1 else 2 * d[end] - inside[end] for end in (0, -1))
    return [first[None], inside, last[None]]


@implements(np.gradient)
def _gradient(f: Value, *varargs: Value, axis: Value = None, edge_order: int = 1) -> Value:
    x = inexact(f)
    axes = axes_in(x, axis)
    spacings = varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes)
    slopes = [
        moveaxis(concatenate(_slopes(moveaxis(x, place, 0), spacing, edge_order), dtype=x.dtype), 0, place)
        for place, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def _trapezoid(y: Value, x: Value = None, dx: Any = 1.0, axis: int = -1) -> Value:
    heights = moveaxis(y, axis, -1)
    widths = dx if x is None else _diff(x if np.ndim(x) == 1 else moveaxis(x, axis, -1))
    return (widths * (heights[..., 1:] + heights[..., :-1]) / 2.0).sum(-1)
