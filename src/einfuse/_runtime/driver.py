"""Python's end of the native runtime: the one copy of it in this process, and the workspaces that runs take."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from einfuse._base.errors import InputError
from einfuse._base.files import cache_folder, replacing
from einfuse._base.machine_code import object_code
from einfuse._runtime import systems
from einfuse._runtime.linker import Library, linking
from einfuse._runtime.native import launch, library, pool, python
from einfuse._runtime.native.compiler import Native, symbol_of
from einfuse._runtime.native.language import annotations_of, linkages
from einfuse._runtime.native.records import Context
from einfuse._target.host import host_target

_ENTRIES: tuple[Native, ...] = (
    *(pool.open_pool, pool.empty_pool, launch.size_plan),
    *(python.open_caller, python.close_caller, python.run_arrays),
)
_DIGEST_BYTES = 16
_codes: dict[str, bytes] = {}


@functools.cache
def _structure(record: type) -> Any:
    return type(
        record.__name__, (ctypes.Structure,), {"_fields_": [(x, ctypes.c_int64) for x in annotations_of(record)]}
    )


def view(record: type, address: int, place: int = 0) -> Any:
    """A record in native memory, or one of a row of them. Every field reads and writes as a number."""
    structure = _structure(record)
    return structure.from_address(address + place * ctypes.sizeof(structure))


def row(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _compile_runtime() -> bytes:
    triple = host_target().triple
    unit = library.unit_for(triple, systems.HOST)
    for function in (*_ENTRIES, *filter(linkages.__contains__, library.FOR_DRIVERS.values())):
        unit.define(function)
    return object_code(library.completed(unit, triple, systems.HOST), triple, library.baseline(triple))


@functools.cache
def runtime_key() -> str:
    """All that its object code depends on."""
    parts = library.source_digest(), host_target().is_x86, systems.HOST, python.HEADER_BYTES
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def offer_runtime(key: str, code: bytes) -> None:
    """A saved module brings a copy, for a machine that has no cache."""
    if key == runtime_key():
        _codes.setdefault(key, code)


def runtime_code() -> bytes:
    """It is kept in the cache, with a checksum, since it takes longer to compile than a small program does."""
    key = runtime_key()
    path = cache_folder() / f"{key}.runtime"
    with contextlib.suppress(OSError):
        if key not in _codes and (stored := path.read_bytes())[:_DIGEST_BYTES] == _digest(stored[_DIGEST_BYTES:]):
            _codes[key] = stored[_DIGEST_BYTES:]
    if key not in _codes:
        _codes[key] = _compile_runtime()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, durable=False) as file:
                file.write(_digest(_codes[key]) + _codes[key])
    return _codes[key]


def _digest(code: bytes) -> bytes:
    return xxhash.xxh3_128_digest(runtime_key().encode() + code)


def _find_in_python(symbol: str) -> int:
    if symbol in python.NUMPY_API:
        capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
        signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
        return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[python.NUMPY_API[symbol]])
    if symbol.startswith(("Py", "_Py")):
        return ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value or 0
    return int(systems.system_named(systems.HOST).find(symbol))


class Runtime:
    """It has the process's one pool of threads, and is never unloaded, since results may outlive everything else."""

    def __init__(self) -> None:
        self.library = Library([runtime_code()], _find_in_python, is_permanent=True)
        self.pool = self.call(pool.open_pool)
        self.main_thread = ctypes.c_uint64(threading.main_thread().ident or 0)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
        self.run_arrays = signature(self.library[symbol_of(python.run_arrays)])
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._after_fork)

    def call(self, function: Native, *words: int) -> int:
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))
        return int(signature(self.library[symbol_of(function)])(*words))

    def _after_fork(self) -> None:
        self.call(pool.empty_pool, self.pool)
        self.main_thread.value = threading.get_ident()


_shared_runtime = functools.cache(Runtime)


def runtime() -> Runtime:
    with linking:
        return _shared_runtime()


class Workspace:
    """What one run at a time needs. `run(feeds, targets)` is `run_arrays` of `native/python.py`.

    `model` is the address of its tables, in `code`. `dtypes` are those of the feeds, and then of the results.
    """

    def __init__(self, code: Library, model: int, weights: int, threads: int, dtypes: Sequence[np.dtype[Any]]) -> None:
        shared = runtime()
        if not (address := shared.call(python.open_caller, model, weights, shared.pool, threads)):
            raise InputError("there is not enough memory to run this module")
        weakref.finalize(self, _close, shared, address, code).atexit = False
        self.caller = view(python.Caller, address)
        self.context = view(Context, self.caller.context)
        self.run: Callable[[list[Any], list[Any]], Any] = functools.partial(shared.run_arrays, ctypes.c_void_p(address))
        self._dtypes = dtypes, (ctypes.c_int64 * len(dtypes))(*map(id, dtypes))
        self.caller.dtypes, self.caller.main_thread = map(ctypes.addressof, (self._dtypes[1], shared.main_thread))


def _close(shared: Runtime, caller: int, _: Library) -> None:
    """Closing reads the model's tables, so their code is kept until now."""
    shared.call(python.close_caller, caller)
