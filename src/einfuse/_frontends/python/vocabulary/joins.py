"""Joining, splitting, padding and repeating."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr.index import Index, maximum, minimum
from einfuse._frontends.python.dispatch import Value, implements
from einfuse._frontends.python.operands import apply_to_parts, as_array, promoted_arrays, tensor_of
from einfuse._frontends.python.sizes import derived, is_whole
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.tracing import ACTIVE
from einfuse._frontends.python.vocabulary.indexing import positions, take
from einfuse._frontends.python.vocabulary.shapes import (
    at_least_1d,
    at_least_2d,
    at_least_3d,
    expand_dims,
    extents_in,
    ravel,
    reshaped,
    spread,
)
from einfuse._ops import assembly, views
from einfuse._ops.builder import Builder, replaced
from einfuse._tensor import ir


def along(x: Tensor, axis: int, start: Value, stop: Value) -> Tensor:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), slice(start, stop))]


@implements(np.concatenate)
def concatenate(arrays: Sequence[Value], /, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    pieces = promoted_arrays(*arrays) if dtype is None else [tensor_of(x, dtype) for x in arrays]
    pieces = list(map(ravel, pieces)) if axis is None else pieces
    return apply_to_parts(assembly.concat, pieces, normalize_axis_index(axis or 0, pieces[0].ndim))


@implements(np.stack)
def stack(arrays: Sequence[Value], axis: int = 0, *, dtype: Any = None) -> Tensor:
    return concatenate([expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Sequence[Value], *, dtype: Any = None) -> Tensor:
    pieces = [at_least_1d(x) for x in tup]
    return concatenate(pieces, int(pieces[0].ndim > 1), dtype=dtype)


implements(np.vstack)(lambda tup, *, dtype=None: concatenate([at_least_2d(x) for x in tup], dtype=dtype))
implements(np.dstack)(lambda tup: concatenate([at_least_3d(x) for x in tup], 2))
implements(np.column_stack)(lambda tup: concatenate([at_least_2d(x).T if np.ndim(x) < 2 else x for x in tup], 1))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements(np.array_split)
def _array_split(ary: Value, indices_or_sections: Value, axis: int = 0) -> list[Tensor]:
    x, cuts = tensor_of(ary), indices_or_sections
    if is_whole(cuts):
        each, extra = divmod(x.shape[axis], int(cuts))
        cuts = [each * k + derived(minimum, k, extra) for k in range(1, int(cuts))]
    return [along(x, axis, start, stop) for start, stop in itertools.pairwise([0, *cuts, None])]


@implements(np.split)
def _split(ary: Value, indices_or_sections: Value, axis: int = 0) -> list[Tensor]:
    if is_whole(indices_or_sections):
        count, n = int(indices_or_sections), np.shape(ary)[axis]
        if n % count:
            raise ProgramError(f"an axis of {n} cannot be split into {count} equal parts")
        indices_or_sections = [n // count * k for k in range(1, count)]
    return _array_split(ary, indices_or_sections, axis)


implements(np.vsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0))
implements(np.dsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2))
implements(np.hsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, int(np.ndim(ary) > 1)))


def _pairs(value: Value, rank: int) -> list[list[Value]]:
    """For each axis, what goes before and what after."""
    depth = tensor_of(value).ndim
    rows = value if depth == 2 else [value if depth else [value]]
    return [[*row] * (2 // len(row)) for row in rows] * (rank if len(rows) == 1 else 1)


@implements(np.pad)
def _pad(array: Value, pad_width: Value, mode: str = "constant", *, constant_values: Value = 0) -> Tensor:
    x = tensor_of(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"padding in the mode {mode!r} cannot be compiled")
    sides = zip(_pairs(pad_width, x.ndim), _pairs(constant_values, x.ndim), range(x.ndim), strict=True)
    for widths, fills, axis in sides:
        if mode != "constant":
            x = apply_to_parts(_extended, x, axis, *extents_in(widths), mode)
        else:
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
            before, after = (spread(tensor_of(fill, x.dtype), shape) for fill, shape in zip(fills, shapes, strict=True))
            x = concatenate([before, x, after], axis)
    return as_array(x)


def _extended(g: Builder, x: ir.Tensor, axis: int, before: Index, after: Index, mode: Any) -> ir.Tensor:
    """Only the borders fold their subscripts back, so the middle is read in whole vectors."""
    n = x.shape[axis]
    for width in (before, after):
        g.require(width, "padding cannot be negative, but is {}", width)
    g.require(n - minimum(before + after, 1), "an axis of {} elements has none to pad with", n)

    def source(index: Index) -> Index:
        if mode != "symmetric":
            return assembly.fold_back(index, n, mode)
        phase = index % maximum(2 * n, 1)
        return minimum(phase, 2 * n - 1 - phase)

    def border(start: Index, width: Index) -> ir.Tensor:
        return g.compute("pad", replaced(x.shape, axis, width), lambda i: x[replaced(i, axis, source(i[axis] + start))])

    return assembly.concat(g, [border(-before, before), x, border(n, after)], axis)


@implements(np.tile)
def _tile(A: Value, reps: Value) -> Tensor:
    x, counts = tensor_of(A), extents_in(reps)
    x = reshaped(x, [*[1] * (len(counts) - x.ndim), *x.shape])
    return as_array(apply_to_parts(views.tile, x, [*extents_in([1] * (x.ndim - len(counts))), *counts]))


@implements(np.repeat)
def _repeat(a: Value, repeats: Value, axis: int | None = None) -> Tensor:
    x = ravel(a) if axis is None else tensor_of(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if np.ndim(repeats):
        return take(x, np.repeat(np.arange(int(n)), np.asarray(repeats)), axis)
    return reshaped(spread(expand_dims(x, axis + 1), [*before, n, repeats, *after]), [*before, n * repeats, *after])


@implements(np.roll)
def roll(a: Value, shift: Value, axis: Value = None) -> Tensor:
    x = tensor_of(a)
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x.shape)
    shifts = list(shift) if np.ndim(shift) else [shift]
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    pairs = zip(
        shifts * (len(axes) if len(shifts) == 1 else 1), axes * (len(shifts) if len(axes) == 1 else 1), strict=True
    )
    for steps, place in pairs:
        n = x.shape[place]
        if isinstance(steps, Tensor):
            x = take(x, positions(n) - steps, place, mode="wrap")
        else:
            is_short = (ACTIVE.get() or isinstance(n, int)) and -n <= steps <= n
            cut = -steps if is_short else -steps % derived(maximum, n, 1)
            x = concatenate([along(x, place, cut, None), along(x, place, None, cut)], place)
    return as_array(x)
