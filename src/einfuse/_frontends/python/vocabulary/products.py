"""Sums of products."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._frontends.python.dispatch import Value, implements, xp
from einfuse._frontends.python.operands import apply, as_array, cast, inexact, is_complex, parts_of, tensor_of
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.vocabulary.complex_numbers import multilinear
from einfuse._frontends.python.vocabulary.shapes import (
    at_least_1d,
    diagonal,
    moveaxis,
    ravel,
    reshaped,
    sliding_windows,
    view_or_copy,
)
from einfuse._ops import contractions, determinant
from einfuse._ops import einsum as contracted
from einfuse._ops.builder import Builder
from einfuse._tensor import ir

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order in which NumPy numbers them


def _product(function: Callable[..., Tensor], operands: Sequence[Value], dtype: Any = None) -> Tensor:
    """Real operands stay real beside complex ones, which halves the work."""
    tensors = [as_array(tensor_of(x)) for x in operands]
    dtype = np.dtype(dtype) if dtype is not None else xp.result_type(*tensors)
    if dtype.kind == "b":
        return cast(function(*(x.astype(np.int32) for x in tensors)), dtype)
    part = np.zeros(0, dtype).real.dtype
    return cast(multilinear(function, [cast(x, dtype if is_complex(x) else part) for x in tensors]), dtype)


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Value, b: Value, /, *, dtype: Any = None) -> Tensor:
    return _product(lambda x, y: apply(contractions.matmul, x, y), [a, b], dtype)


def _einsum(g: Builder, equation: str, *operands: ir.Tensor) -> ir.Tensor:
    return contracted.einsum(g, equation, operands)


@implements(np.einsum)
def einsum(*operands: Value, dtype: Any = None, optimize: Value = False) -> Tensor:
    """The compiler always orders the products itself."""
    if isinstance(operands[0], str):
        equation, arrays = operands[0], operands[1:]
    else:
        arrays, lists = operands[: len(operands) // 2 * 2 : 2], operands[1::2]
        terms = [
            "".join("..." if x is ... else _LETTERS[x] for x in labels)
            for labels in (*lists, *operands[2 * len(lists) :])
        ]
        equation = "->".join([",".join(terms[: len(lists)]), *terms[len(lists) :]])
    result = _product(lambda *parts: apply(_einsum, equation, *parts), arrays, dtype)
    result._is_dense = result.ndim < 2
    return view_or_copy(arrays[0], result) if len(arrays) == 1 and result.ndim else result


@implements(np.tensordot)
def tensordot(a: Value, b: Value, axes: Value = 2) -> Value:
    x, y = tensor_of(a), tensor_of(b)
    left, right = axes if isinstance(axes, Sequence) else (range(x.ndim - axes, x.ndim), range(axes))
    pairs = dict(zip(normalize_axis_tuple(right, y.ndim), normalize_axis_tuple(left, x.ndim), strict=True))
    for theirs, mine in pairs.items():
        if isinstance(m := x.shape[mine], int) and isinstance(n := y.shape[theirs], int) and m != n:
            raise ProgramError(f"cannot multiply an axis of {m} by one of {n}")
    first, second = list(range(x.ndim)), [pairs.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    result = einsum(x, first, y, second, [label for label in first + second if label not in pairs.values()])
    return xp.copy(result, "C")


@implements(np.dot)
def dot(a: Value, b: Value) -> Tensor:
    ranks = np.ndim(a), np.ndim(b)
    return _or_scalar(tensordot(a, b, 0 if 0 in ranks else (-1, -min(ranks[1], 2))))


def _or_scalar(x: Tensor) -> Tensor:
    return x if x.ndim else x[()]


implements(np.inner)(lambda a, b, /: _or_scalar(tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)))
implements(np.outer)(lambda a, b: ravel(a)[:, None] * ravel(b))
implements(np.vdot)(lambda a, b, /: dot(ravel(a).conj(), ravel(b)))
implements(np.trace)(lambda a, offset=0, axis1=0, axis2=1, dtype=None: diagonal(a, offset, axis1, axis2).sum(-1, dtype))
implements(np.linalg.det)(lambda a: apply(determinant.determinant, inexact(a)))


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(a: Value, b: Value, /, *, axis: int = -1) -> Tensor:
    return matmul(moveaxis(a, axis, -1).conj()[..., None, :], moveaxis(b, axis, -1)[..., None])[..., 0, 0][()]


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Value]) -> Tensor:
    result = tensor_of(arrays[0])
    for array in arrays[1:]:
        result = matmul(result, array)
    return result


@implements(np.linalg.matrix_power)
def _matrix_power(a: Value, n: int) -> Tensor:
    x = result = tensor_of(a)
    if n < 1:
        raise UnsupportedError("only a positive power of a matrix can be compiled")
    for bit in f"{n:b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


@implements(np.kron)
def _kron(a: Value, b: Value) -> Tensor:
    rank = max(np.ndim(a), np.ndim(b))
    left, right = ([*[1] * (rank - np.ndim(x)), *tensor_of(x).shape] for x in (a, b))
    x = reshaped(tensor_of(a), [extent for n in left for extent in (n, 1)])
    y = reshaped(tensor_of(b), [extent for n in right for extent in (1, n)])
    return reshaped(x * y, [m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross)
def _cross(a: Value, b: Value, *, axis: int = -1) -> Tensor:
    x, y = (moveaxis(value, axis, 0) for value in (a, b))
    if x.shape[0] != 3 or y.shape[0] != 3:
        raise UnsupportedError("a cross product can be compiled only for vectors of three elements")
    return moveaxis(xp.stack([x[k - 2] * y[k - 1] - x[k - 1] * y[k - 2] for k in range(3)], -1), -1, axis)


@implements(np.correlate)
def _correlate(a: Value, v: Value, mode: str = "valid") -> Tensor:
    signal, taps = tensor_of(a), tensor_of(v)
    if taps.shape[0] > signal.shape[0]:
        return _correlate(taps, signal, mode)[::-1].conj()
    (n,) = taps.shape
    widths = {"valid": (0, 0), "same": (n // 2, n - 1 - n // 2), "full": (n - 1, n - 1)}[mode]
    return matmul(sliding_windows(xp.pad(signal, widths), [n]), taps.conj())


@implements(np.convolve)
def _convolve(a: Value, v: Value, mode: str = "full") -> Tensor:
    signal, taps = at_least_1d(a), at_least_1d(v)
    if taps.shape[0] > signal.shape[0]:
        signal, taps = taps, signal
    return _correlate(signal, taps[::-1].conj(), mode)


@implements(np.cov)
def _covariance(m: Value, y: Value = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Value:
    given = [
        xp.atleast_2d(tensor_of(x)) if rowvar or np.ndim(x) < 2 else tensor_of(x).T for x in (m, y) if x is not None
    ]
    x = xp.concatenate(given)
    x = x.astype(xp.result_type(x, np.float64))
    x = x - x.mean(1, keepdims=True)
    return (x @ x.T.conj() / (x.shape[1] - (int(not bias) if ddof is None else ddof))).squeeze()


@implements(np.corrcoef)
def _correlation(x: Value, y: Value = None, rowvar: bool = True) -> Value:
    c = _covariance(x, y, rowvar)
    if not c.ndim:
        return c / c
    deviations = xp.sqrt(parts_of(diagonal(c))[0])
    return (c / deviations[:, None] / deviations).clip(-1, 1)
