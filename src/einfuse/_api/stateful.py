"""A module some of whose outputs grow in the memory of its inputs."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from einfuse._api.module import Module, converted
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._runtime.hosted import Runnable
from einfuse._runtime.plan import Port
from einfuse._runtime.sizing import bind_sizes

_LEAST_CAPACITY = 64
_claiming = threading.Lock()


class _Reserve(np.ndarray[Any, Any]):
    """Only the `latest` view may be appended to. Earlier ones stay as they are, since nothing is overwritten."""

    latest: weakref.ref[Array] | None = None


class StatefulModule(Module):
    """`executable` is of a program that `grow_in_place` made for `state`."""

    def __init__(self, executable: Runnable, state: Mapping[str, str]) -> None:
        plan, names = executable.plan, executable.result_names
        feeds = [replace(x, shape=x.shape[1:]) if x.name in state else x for x in plan.feeds[: -len(state)]]
        super().__init__(feeds, lambda _: executable, executable)
        self._pairs: list[tuple[int, int, int]] = []  # the feed, the result and the axis
        for before, after in state.items():
            feed, result = [x.name for x in feeds].index(before), names.index(after)
            shapes = zip(feeds[feed].shape, plan.results[result].shape[1:], strict=True)
            self._pairs.append((feed, result, next(axis for axis, (a, b) in enumerate(shapes) if a is not b)))
        self._states = {feed for feed, _, _ in self._pairs}

    def save(self, path: str | os.PathLike[str]) -> None:
        raise UnsupportedError("a module with state cannot be saved; compile it without, or rely on the cache")

    def _arrays(self, values: Sequence[Any]) -> list[Array]:
        return [
            value if place in self._states and _is_view(value, feed) else converted(value, feed)
            for place, (value, feed) in enumerate(zip(values, self._feeds, strict=True))
        ]

    def _results(self, executable: Runnable, arrays: list[Array]) -> list[Array]:
        sizes, reserves, shapes = bind_sizes(self._feeds, [array.shape for array in arrays]), [], []
        for feed, result, axis in self._pairs:
            past, length = arrays[feed], executable.plan.results[result].shape[axis + 1].evaluate(sizes.__getitem__)
            reserves.append(_with_room(past, axis, length))
            shapes.append((*past.shape[:axis], length, *past.shape[axis + 1 :]))
            arrays[feed] = np.empty((0, *past.shape), past.dtype)
        results = executable.run([*arrays, *reserves])
        for (_, result, _), reserve, shape in zip(self._pairs, reserves, shapes, strict=True):
            results[result] = np.ndarray(shape, reserve.dtype, reserve, 0, reserve.strides)
            reserve.latest = weakref.ref(results[result])
        return results


def _is_view(value: object, feed: Port) -> bool:
    return isinstance(value, np.ndarray) and isinstance(value.base, _Reserve) and value.dtype == feed.dtype.numpy


def _with_room(past: Array, axis: int, length: int) -> _Reserve:
    """The reserve that `past` is the latest view of, or else a copy with room for twice the length."""
    if isinstance(reserve := past.base, _Reserve):
        with _claiming:
            if reserve.latest and reserve.latest() is past and reserve.strides == past.strides:
                reserve.latest = None
                if reserve.shape[axis] >= length:
                    return reserve
    shape = (*past.shape[:axis], max(2 * length, _LEAST_CAPACITY), *past.shape[axis + 1 :])
    try:
        reserve = _Reserve(shape, past.dtype)
    except (MemoryError, ValueError):
        raise InputError(f"cannot allocate a state of shape {list(shape)}") from None
    reserve[tuple(map(slice, past.shape))] = past
    return reserve
