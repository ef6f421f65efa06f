"""Subscripts, basic and advanced, to read and to write; and the functions that pick elements."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Index
from einfuse._frontends.python.dispatch import Value, implements, xp
from einfuse._frontends.python.operands import apply, apply_to_parts, as_array, cast, promoted, tensor_of
from einfuse._frontends.python.record import Node, leaves
from einfuse._frontends.python.sizes import Size, index_of, is_whole, symbolic
from einfuse._frontends.python.tensor import Tensor, view_of
from einfuse._frontends.python.tracing import NeedsArray
from einfuse._frontends.python.vocabulary.shapes import ravel, reshaped, spread
from einfuse._frontends.python.vocabulary.slices import Span, from_front, read_box, span_of, write_box
from einfuse._ops import broadcast, selection, subscripts, views
from einfuse._ops.builder import Builder
from einfuse._tensor import ir

_COMBINERS = {"add": ir.Reducer.SUM, "multiply": ir.Reducer.PRODUCT, "maximum": ir.Reducer.MAX}
_COMBINERS |= {"minimum": ir.Reducer.MIN, "subtract": ir.Reducer.SUM}


@dataclass
class _Subscript:
    """A box, whose `dropped` axes then go, and to which `added` ones come. The `arrays` index axes of that."""

    box: tuple[Span, ...]
    dropped: list[int]
    added: list[int]
    arrays: dict[int, Tensor]
    measured: list[Node]
    is_dense: bool

    def read(self, x: Tensor) -> Tensor:
        part = Tensor(*(read_box(node, self.box, self.measured) for node in x._parts))
        return apply_to_parts(_regrouped, part, self.dropped, self.added) if self.dropped or self.added else part

    def write(self, x: Tensor, values: Tensor) -> Tensor:
        if self.dropped or self.added:
            values = apply_to_parts(_regrouped, values, self.added, self.dropped)
        pairs = zip(x._parts, values._parts, strict=True)
        return Tensor(*(write_box(node, self.box, new, self.measured) for node, new in pairs))


def _regrouped(g: Builder, x: ir.Tensor, dropped: Sequence[int], added: Sequence[int]) -> ir.Tensor:
    return views.unsqueeze(g, views.squeeze(g, x, dropped), added)


def _item(item: Value) -> Value:
    if item is None or item is ... or isinstance(item, slice) or (is_whole(item) and not isinstance(item, bool)):
        return item
    array = tensor_of(item, np.int64 if isinstance(item, list) and not item else None)
    if array.dtype.kind not in "biu":
        raise ProgramError(f"a subscript must hold integers or truth values, not {array.dtype}")
    if array.dtype.kind == "b" and not array.ndim:
        raise UnsupportedError("a single truth value as a subscript cannot be compiled")
    return array


def _axes_taken(item: Value) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype.kind == "b" else 1
    return int(item is not None and item is not ...)


def _parse(x: Tensor, key: Value) -> _Subscript:
    items = list(map(_item, key if isinstance(key, tuple) else (key,)))
    left = x.ndim - sum(map(_axes_taken, items))
    if left < 0 or sum(item is ... for item in items) > 1:
        raise ProgramError(f"too many subscripts for a tensor of {x.ndim} axes")
    is_advanced = any(isinstance(item, Tensor) for item in items)
    measured = [node for size in leaves(items) if isinstance(size, Size) for node in size._measured]
    shape, box, parsed = x._latest[0].outline.shape, list[Span](), _Subscript((), [], [], {}, measured, True)
    for item in items if any(item is ... for item in items) else [*items, ...]:
        axis = len(box)
        place = axis + len(parsed.added) - len(parsed.dropped)
        if item is None:
            parsed.added.append(place)
        elif item is ...:
            if not left and place - 1 in parsed.arrays and axis < x.ndim:
                raise UnsupportedError("an ellipsis that stands for no axes cannot follow an array in a subscript")
            box += [Span(ZERO, n) for n in shape[axis : axis + left]]
        elif isinstance(item, slice):
            start, stop = (None if end is None else index_of(end) for end in (item.start, item.stop))
            box.append(span_of(start, stop, 1 if item.step is None else operator.index(item.step), shape[axis]))
        elif not is_advanced:
            parsed.measured += apply(_checked, symbolic(item), shape[axis])._parts
            box.append(Span(from_front(index_of(item), shape[axis]), ONE))
            parsed.dropped.append(axis)
        else:
            array = tensor_of(item)
            if array.dtype.kind == "b":
                parsed.measured += apply(_fitting, array, shape[axis : axis + array.ndim])._parts
            found = nonzero(array) if array.dtype.kind == "b" else (as_array(array),)
            parsed.arrays |= dict(enumerate(found, place))
            box += [Span(ZERO, n) for n in shape[axis : axis + len(found)]]
    parsed.box = tuple(box)
    cut = [axis for axis, span in enumerate(box) if span != (ZERO, shape[axis], 1)]
    parsed.is_dense = not cut or (box[cut[-1]].step == 1 and all(span.length is ONE for span in box[: cut[-1]]))
    return parsed


def _checked(g: Builder, place: Index, n: Index) -> ir.Tensor:
    for room in (n - 1 - place, n + place):
        g.require(room, "index {} is out of range for an axis of {}", place, n)
    return ir.Tensor("check", (), DType.BOOL)


def _fitting(g: Builder, mask: ir.Tensor, shape: ir.Shape) -> ir.Tensor:
    g.equate_shapes(mask.shape, shape, "a mask and the axes that it indexes")
    return ir.Tensor("check", (), DType.BOOL)


def _checked_by(x: Tensor, checks: Sequence[Node]) -> Tensor:
    """`x`, in a program that also has the guards of `checks`."""
    return Tensor(*(Node(_same, part, measured=checks) for part in x._parts), is_dense=x.ndim < 2)


def _same(_: Builder, x: ir.Tensor) -> ir.Tensor:
    return x


@implements(operator.getitem)
def _get(x: Tensor, key: Value) -> Tensor:
    subscript = _parse(x, key)
    if subscript.arrays:
        picked = apply_to_parts(_select, subscript.read(x), list(subscript.arrays.items()))
        return _checked_by(picked, subscript.measured)
    view = view_of(x, subscript.read, subscript.write, subscript.is_dense)
    return Tensor(*view._parts) if not view.ndim and not any(item is ... for item in leaves(key)) else view


def _select(g: Builder, x: ir.Tensor, arrays: Sequence[tuple[int, ir.Tensor]]) -> ir.Tensor:
    return subscripts.select(g, x, dict(arrays))


def _scatter(
    g: Builder, x: ir.Tensor, arrays: Sequence[tuple[int, ir.Tensor]], values: ir.Tensor, reducer: ir.Reducer | None
) -> ir.Tensor:
    broadcast.check_broadcasts_to(g, values.shape, subscripts.select(g, x, dict(arrays)).shape)
    return subscripts.assign(g, x, dict(arrays), values, reducer)


def _fitted(value: Value, dtype: np.dtype[Any], rank: int) -> Tensor:
    """A value to store. NumPy drops leading axes of one element that it has too many."""
    values = tensor_of(value, dtype)
    return values if values.ndim <= rank else apply_to_parts(views.squeeze, values, list(range(values.ndim - rank)))


@implements(operator.setitem)
def _set(x: Value, key: Value, value: Value, reducer: ir.Reducer | None = None) -> None:
    if not isinstance(x, Tensor):
        raise NeedsArray("a tensor cannot be written into a NumPy array; make that with numpy.zeros_like")
    if reducer is None and (blended := _blended(x, key, value)) is not None:
        return x._write(blended)
    subscript = _parse(x, key)
    part = subscript.read(x)
    if subscript.arrays:
        arrays = list(subscript.arrays.items())
        values = _fitted(value, x.dtype, apply_to_parts(_select, part, arrays).ndim)
        part = _checked_by(apply_to_parts(_scatter, part, arrays, values, reducer), subscript.measured)
    else:
        values = spread(_fitted(value, x.dtype, part.ndim), part.shape)
        part = values if reducer is None else apply_to_parts(_combined, part, values, reducer)
    return x._write(subscript.write(x, part))


def _combined(g: Builder, a: ir.Tensor, b: ir.Tensor, reducer: ir.Reducer) -> ir.Tensor:
    return broadcast.elementwise(g, "combine", reducer.combine, a, b)


def _blended(x: Tensor, key: Value, value: Value) -> Tensor | None:
    """`x[mask] = v`, where `v` is the same for each place that the mask picks, needs no list of places."""
    if not isinstance(key, Tensor | np.ndarray) or key.dtype.kind != "b" or np.ndim(value) > x.ndim - key.ndim:
        return None
    mask = tensor_of(key)
    check = apply(_fitting, mask, list(map(symbolic, x.shape[: mask.ndim])))
    chosen = where(mask[(..., *[None] * (x.ndim - mask.ndim))], spread(tensor_of(value, x.dtype), x.shape), x)
    return _checked_by(spread(chosen, x.shape), check._parts)


def combine_at(ufunc: np.ufunc, x: Tensor, key: Value, value: Value = None) -> None:
    name = ufunc.__name__
    if name not in _COMBINERS or value is None or (x.dtype.kind == "c" and _COMBINERS[name] is not ir.Reducer.SUM):
        raise UnsupportedError(f"numpy.{name}.at cannot be compiled here")
    values = promoted(value, x)[0]
    if x.dtype.kind in "biu" and values.dtype.kind not in "biu":
        raise UnsupportedError(f"numpy.{name}.at of {values.dtype} on {x.dtype} cannot be compiled")
    _set(x, key, -cast(values, x.dtype) if name == "subtract" else values, _COMBINERS[name])


@implements(np.where)
def where(condition: Value, *sides: Value) -> Value:
    if not sides:
        return nonzero(condition)
    a, b = promoted(*sides)
    return as_array(apply_to_parts(_where, tensor_of(condition, bool), a, b))


def _where(g: Builder, *operands: ir.Tensor) -> ir.Tensor:
    return broadcast.elementwise(g, "where", build.select, *operands)


@implements(np.select)
def _select_first(condlist: Sequence[Value], choicelist: Sequence[Value], default: Value = 0) -> Tensor:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.copyto)
def _copy_to(dst: Value, src: Value, *, where: Value = True) -> None:
    if not np.can_cast(promoted(src, dst)[0].dtype, dst.dtype, "same_kind"):
        raise ProgramError(f"the source cannot be stored as {dst.dtype}")
    _set(dst, ..., src if where is True else xp.where(where, tensor_of(src, dst.dtype), dst))


@implements(np.nonzero)
def nonzero(a: Value) -> tuple[Tensor, ...]:
    mask = tensor_of(a, bool)
    if mask.ndim == 1:
        return (flat_nonzero(mask),)
    return tuple(as_array(row) for row in apply(selection.nonzero, mask))


@implements(np.flatnonzero)
def flat_nonzero(a: Value) -> Tensor:
    return apply(selection.true_places, tensor_of(a, bool))


implements(np.argwhere)(lambda a: apply(selection.nonzero, tensor_of(a, bool)).T)


@implements(np.take)
def take(a: Value, indices: Value, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    x, places = tensor_of(a), tensor_of(indices)
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if places.dtype.kind not in "biu":
        raise ProgramError(f"indices must be integers, not {places.dtype}")
    places, n = cast(places, np.dtype(np.int64)), x.shape[axis]
    if mode != "raise":
        places = {"wrap": lambda: places % n, "clip": lambda: places.clip(0, n - 1)}[mode]()
    return x[(*[slice(None)] * axis, places)]


def _along(x: Tensor, indices: Value, axis: int) -> tuple[Value, ...]:
    if np.ndim(indices) != x.ndim:
        raise ProgramError("the indices and the array must have the same number of axes")
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(
        indices if place == axis else reshaped(positions(n), [n, *[1] * (x.ndim - 1 - place)])
        for place, n in enumerate(x.shape)
    )


def positions(count: Value) -> Tensor:
    return apply(_positions, symbolic(count))


def _positions(g: Builder, count: Index) -> ir.Tensor:
    g.require(count, "a tensor cannot have an extent of {}", count)
    return g.compute("range", [count], lambda i: build.index_value(i[0]))


@implements(np.take_along_axis)
def _take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Tensor:
    x = ravel(arr) if axis is None else tensor_of(arr)
    return x[_along(x, indices, axis or 0)]


@implements(np.put_along_axis)
def _put_along_axis(arr: Value, indices: Value, values: Value, axis: int) -> None:
    _set(arr, _along(arr, indices, axis), values)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Value, val: Value) -> None:
    if a.ndim != 2 or np.ndim(val):
        raise UnsupportedError("only one value can fill the diagonal, and only that of a matrix")
    _set(a, ..., where(positions(a.shape[0])[:, None] == positions(a.shape[1]), tensor_of(val, a.dtype), a))
