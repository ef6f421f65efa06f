"""Interning; and one compile at a time, during which the results of the algebra's hottest functions are remembered."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from einfuse._base.errors import InputError, UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

lock = threading.RLock()  # expressions are interned in tables that threads must not race on
_clears: list[Callable[[], None]] = []


class Entry(weakref.ref[Any]):
    """In a table of interned nodes. It is several times cheaper to make than one of a `WeakValueDictionary`."""

    __slots__ = ("key",)
    key: tuple[Any, ...]


interned: dict[tuple[Any, ...], Entry] = {}


def intern(key: tuple[Any, ...], node: object) -> None:
    interned[key] = entry = Entry(node, _forget)
    entry.key = key


def _forget(entry: Entry, table: dict[tuple[Any, ...], Entry] = interned) -> None:
    if table.get(entry.key) is entry:
        del table[entry.key]


def remembered(function: Function) -> Function:
    cached = functools.lru_cache(1 << 16)(function)
    _clears.append(cached.cache_clear)
    return cast(Function, cached)


def forget_results() -> None:
    for clear in _clears:
        clear()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """What is remembered is dropped afterwards, since an index can keep a model's weights alive."""
    with lock:
        thresholds = gc.get_threshold()
        gc.set_threshold(thresholds[0] and 100_000)  # the passes make many objects and few cycles
        try:
            yield
        except MemoryError:
            raise InputError("there is not enough memory to compile this program") from None
        except RecursionError:
            raise UnsupportedError("the program is nested too deeply for Python's recursion limit") from None
        finally:
            gc.set_threshold(*thresholds)
            forget_results()
