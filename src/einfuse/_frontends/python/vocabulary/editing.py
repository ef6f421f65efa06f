"""Functions that are subscripts in other words: flat places, insertions, deletions and choices."""

import operator
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from einfuse._base.errors import UnsupportedError
from einfuse._frontends.python.dispatch import Value, call, implements, xp
from einfuse._frontends.python.operands import insisting, promoted, tensor_of
from einfuse._frontends.python.sizes import count_of, is_whole
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.vocabulary.indexing import flat_nonzero, positions, take, where
from einfuse._frontends.python.vocabulary.joins import along, concatenate, stack
from einfuse._frontends.python.vocabulary.shapes import at_least_2d, broadcast_arrays, moveaxis, reshaped, spread


def _flat(a: Value) -> Tensor:
    """Not a view."""
    return reshaped(x := tensor_of(a), [x.size])


@implements(np.flatiter)
class _Flat:
    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, key: Value) -> Tensor:
        return _flat(self._x)[key]

    def __setitem__(self, key: Value, value: Value) -> None:
        flat = _flat(self._x)
        flat[key] = _flat(value) if np.ndim(value) > 1 else value
        self._x[...] = reshaped(flat, self._x.shape)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(_flat(self._x))


implements(np.put)(lambda a, ind, v: call(np.flatiter, a).__setitem__(_flat(ind), v))


@implements(np.putmask)
def _put_mask(a: Value, /, mask: Value, values: Value) -> None:
    new = reshaped(tensor_of(values), a.shape) if np.ndim(values) else values
    call(operator.setitem, a, ..., where(reshaped(tensor_of(mask), a.shape), tensor_of(new, a.dtype), a))


@implements(np.resize)
def _resize(a: Value, new_shape: Value) -> Tensor:
    x, shape = _flat(a), list(new_shape) if np.ndim(new_shape) else [new_shape]
    return reshaped(take(x, positions(count_of(shape)), mode="wrap"), shape)


@implements(np.unravel_index)
def _unravel_index(indices: Value, shape: Sequence[Value]) -> tuple[Tensor, ...]:
    flat = tensor_of(indices).astype(np.int64, casting="same_kind")
    flat = insisting(flat, (flat >= 0) & (flat < count_of(shape)), "an index lies outside the shape")
    return tuple(flat // count_of(shape[axis + 1 :]) % n for axis, n in enumerate(shape))


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Sequence[Value], dims: Sequence[Value]) -> Value:
    flat: Value = 0
    for places, n in zip(multi_index, dims, strict=True):
        x = tensor_of(places).astype(np.int64, casting="same_kind")
        flat = flat * n + insisting(x, (x >= 0) & (x < n), "an index lies outside the shape")
    return flat


implements(np.triu_indices_from)(lambda arr, k=0: np.triu_indices(len(arr), k, int(arr.shape[1])))
implements(np.tril_indices_from)(lambda arr, k=0: np.tril_indices(len(arr), k, int(arr.shape[1])))
implements(np.diag_indices)(lambda n, ndim=2: (positions(n),) * ndim)
implements(np.diag_indices_from)(lambda arr: (positions(arr.shape[0]),) * arr.ndim)
implements(np.compress)(lambda condition, a, axis=None: take(a, flat_nonzero(condition), axis))
implements(np.extract)(lambda condition, arr: take(arr, flat_nonzero(condition)))


@implements(np.ix_)
def _open_mesh(*args: Value) -> tuple[Tensor, ...]:
    lines = [flat_nonzero(x) if x.dtype == bool else x for x in map(tensor_of, args)]
    return tuple(x[(*[None] * axis, slice(None), *[None] * (len(args) - 1 - axis))] for axis, x in enumerate(lines))


@implements(np.choose)
def _choose(a: Value, choices: Sequence[Value], *, mode: str = "raise") -> Value:
    sides, x = promoted(*choices), tensor_of(a).astype(np.int64, casting="safe")
    if mode == "raise":
        x = insisting(x, (x >= 0) & (x < len(sides)), "an index names none of the choices")
    x = x % len(sides) if mode == "wrap" else x
    result = broadcast_arrays(sides[0], x)[0].copy()
    for place, side in enumerate(sides[1:], 1):
        result = where(x >= place, side, result)
    return result[()]


@implements(np.piecewise)
def _piecewise(x: Value, condlist: Sequence[Value], funclist: Sequence[Value]) -> Tensor:
    """A function gets only its own elements, since it may reduce them."""
    x = tensor_of(x)
    masks = [tensor_of(mask, bool) for mask in condlist]
    masks += [~stack(masks).any(0)] * (len(funclist) - len(masks))
    result: Tensor = xp.zeros_like(x)
    for mask, function in zip(masks, funclist, strict=True):
        result[mask] = function(x[mask]) if callable(function) else function
    return result


def _on_one_axis(arr: Value, axis: int | None) -> tuple[Tensor, int]:
    x = _flat(arr) if axis is None else tensor_of(arr)
    return x, normalize_axis_index(axis or 0, x.ndim)


@implements(np.delete)
def _delete(arr: Value, obj: Value, axis: int | None = None) -> Tensor:
    x, axis = _on_one_axis(arr, axis)
    if is_whole(obj) and -(n := x.shape[axis]) <= obj < n:
        return concatenate([along(x, axis, None, obj), along(x, axis, obj + 1 if obj != -1 else n, None)], axis)
    is_kept = call(np.ones, x.shape[axis], bool)
    is_kept[obj if isinstance(obj, slice) else tensor_of(obj)] = False
    return take(x, flat_nonzero(is_kept), axis)


@implements(np.insert)
def _insert(arr: Value, obj: Value, values: Value, axis: int | None = None) -> Tensor:
    x, axis = _on_one_axis(arr, axis)
    if not is_whole(obj) or not -x.shape[axis] <= obj <= x.shape[axis]:
        raise UnsupportedError("numpy.insert can be compiled only for one place within the axis")
    new = moveaxis(call(np.array, values, x.dtype, ndmin=x.ndim), 0, axis)
    new = spread(new, [*x.shape[:axis], new.shape[axis], *x.shape[axis + 1 :]])
    return concatenate([along(x, axis, None, obj), new, along(x, axis, obj, None)], axis)


@implements(np.block)
def _block(arrays: Value) -> Tensor:
    def depth(item: Value) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def rank(item: Value) -> int:
        return max(depth(item), *map(rank, item)) if isinstance(item, list) else int(np.ndim(item))

    def joined(item: Value, ndim: int) -> Value:
        if isinstance(item, list):
            return concatenate([joined(part, ndim) for part in item], -depth(item))
        return call(np.array, item, ndmin=ndim)

    return tensor_of(joined(arrays, rank(arrays)))


def _range(item: slice) -> Value:
    start, step = item.start or 0, 1 if item.step is None else item.step
    if isinstance(step, complex):
        return call(np.linspace, start, item.stop, int(abs(step)))
    return call(np.arange, start, item.stop, step)


def _pieces(items: Sequence[Value]) -> list[Tensor]:
    return promoted(*(_range(item) if isinstance(item, slice) else item for item in items))


implements(type(np.r_))(lambda *items: concatenate([xp.atleast_1d(x) for x in _pieces(items)]))
implements(type(np.c_))(lambda *items: concatenate([at_least_2d(x).T if x.ndim < 2 else x for x in _pieces(items)], -1))


def _grid(is_open: bool, items: Sequence[Value]) -> Value:
    lines = call(np.meshgrid, *_pieces(items), sparse=is_open, indexing="ij")
    return lines if is_open else stack(lines)


implements(type(np.mgrid))(lambda *items: _grid(False, items) if items[1:] else _range(*items))
implements(type(np.ogrid))(lambda *items: _grid(True, items) if items[1:] else _range(*items))
