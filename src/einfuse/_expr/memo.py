"""One compile at a time, during which the results of the algebra's hottest functions are remembered."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from einfuse._base.errors import InputError, UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

lock = threading.RLock()  # expressions are interned in tables that threads must not race on
_clears: list[Callable[[], None]] = []


def remembered(function: Function) -> Function:
    cached = functools.lru_cache(1 << 16)(function)
    _clears.append(cached.cache_clear)
    return cast(Function, cached)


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
            for clear in _clears:
                clear()
