"""Lets the author's functions see tensors where NumPy has no protocol: `np.asarray(x)`, `np.zeros(x.shape)`, `len(x)`.

Each runs as a copy whose globals are looked up through a `Namespace`. NumPy itself is never patched.
"""

import builtins
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from einfuse._frontends.python.dispatch import Value, call, implementations
from einfuse._frontends.python.jit.code import is_authors, is_loading_a_callee, names_in
from einfuse._frontends.python.jit.stand_ins import conversion, stand_in_for
from einfuse._frontends.python.operands import as_array, constant_of, has_tensors
from einfuse._frontends.python.record import leaves
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.tracing import ACTIVE, untraced

SHARED = "the caller would see a write to this array; write to a .copy() of it, and return that"
_Cached = type(functools.cache(len))
_CONSTRUCTORS = ("__init__", "__post_init__")


class Namespace:
    """With `lifts_arrays`, the arrays that NumPy makes or variables hold are tensors too, so tensors can enter them."""

    def __init__(self, package: str, lifts_arrays: bool) -> None:
        self._package, self._lifts_arrays = package, lifts_arrays
        self._seen: dict[int, tuple[object, Any]] = {}

    def rebind(self, value: Any) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if isinstance(value, np.ndarray):
            return self._lifted(value, is_shared=True)
        if (replacement := stand_in_for(value)) is not None:
            return replacement
        if isinstance(value, _Cached):
            return self._remember(value, self._outside_the_trace(value))
        if isinstance(value, types.MethodType):
            return types.MethodType(self.rebind(value.__func__), value.__self__)
        if type(value) is functools.partial:
            return functools.partial(self.rebind(value.func), *value.args, **value.keywords)
        if isinstance(value, types.FunctionType) and is_authors(value, self._package):
            return value if names_in(value.__code__).rebinds else self._copy(value)
        if isinstance(value, types.ModuleType):
            is_followed = value.__name__.partition(".")[0] in ("numpy", "scipy") or is_authors(value, self._package)
            return _Module(value, self.rebind) if is_followed else value
        is_function = callable(value) and not isinstance(value, type | np.ufunc) and hasattr(value, "__name__")
        if is_function and str(getattr(value, "__module__", None)).partition(".")[0] == "numpy":
            return self._remember(value, self._standing_in(value))
        return value

    def _remember(self, value: object, replacement: Any) -> Any:
        return self._seen.setdefault(id(value), (value, replacement))[1]

    def _copy(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        variables = _Globals(function.__globals__, self.rebind)
        copy = types.FunctionType(function.__code__, variables, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self._remember(function, copy)  # first, since it may call itself
        code = function.__code__
        for name, cell, original in zip(code.co_freevars, cells, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                value = original.cell_contents
                cell.cell_contents = value if callable(value) and name in names_in(code).passed else self.rebind(value)
        return copy

    def _lifted(self, array: Value, is_shared: bool) -> Value:
        if not self._lifts_arrays or type(array) is not np.ndarray or array.dtype.kind not in "biufc":
            return array
        tensor = as_array(constant_of(array))
        tensor._memory.protection = SHARED if is_shared else ""
        return tensor

    def _standing_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def stand_in(*args: Value, **kwargs: Value) -> Value:
            if function in implementations() and has_tensors((args, kwargs)):
                return call(function, *args, **kwargs)
            result = (np.zeros if function is np.empty else function)(*args, **kwargs)
            if not isinstance(result, np.ndarray):
                return result
            given = [x for x in leaves((args, kwargs)) if isinstance(x, np.ndarray)]
            return self._lifted(result, any(np.may_share_memory(result, x) for x in given))

        return stand_in

    def _outside_the_trace(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """So that no tensor or size stays in its cache."""

        def plain(x: Value) -> Value:
            return int(x) if isinstance(x, Size) else x._number() if isinstance(x, Tensor) and x._is_scalar else x

        @functools.wraps(function)
        def stand_in(*args: Value, **kwargs: Value) -> Value:
            args, kwargs = tuple(map(plain, args)), {name: plain(x) for name, x in kwargs.items()}
            with untraced():
                return self._lifted(function(*args, **kwargs), is_shared=True)

        return stand_in


def _loaded(value: Any, rebind: Callable[[Any], Any]) -> Any:
    """A function or a type is replaced only where it is called, so that it still compares as itself."""
    if not callable(value):
        return rebind(value)
    return _callee(value, rebind) if is_loading_a_callee(sys._getframe(2)) else value


def _callee(value: Any, rebind: Callable[[Any], Any]) -> Any:
    if value is map:
        return lambda function, *args, **options: map(_callee(function, rebind), *args, **options)
    return conversion(value) if isinstance(value, type) else rebind(value)


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], rebind: Callable[[Any], Any]) -> None:
        super().__init__({name: real[name] for name in ("__name__", "__package__", "__spec__") if name in real})
        self["__builtins__"] = vars(builtins) | {"__import__": self._import}
        self._real, self._rebind = real, rebind

    def _import(self, *arguments: Any) -> Any:
        """Native code imports through the frame that called it, and gives a list for the names."""
        module = __import__(*arguments)
        return module if isinstance(arguments[3], list) else self._rebind(module)

    def __missing__(self, name: str) -> Any:
        return _loaded(self._real[name] if name in self._real else vars(builtins)[name], self._rebind)


class _Module:
    def __init__(self, module: types.ModuleType, rebind: Callable[[Any], Any]) -> None:
        vars(self).update(_module=module, _rebind=rebind)

    def __getattr__(self, name: str) -> Any:
        return _loaded(getattr(self._module, name), self._rebind)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)


class _Method:
    """Is the `original` to all but a trace."""

    def __init__(self, name: str, original: Any) -> None:
        self._is_special, self.original = name.startswith("__"), original

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if isinstance(self.original, functools.cached_property):  # what it keeps must be no tensor
            with contextlib.nullcontext() if has_tensors(getattr(instance, "__dict__", ())) else untraced():
                return self.original.__get__(instance, owner)
        bound, trace = self.original.__get__(instance, owner), ACTIVE.get()
        return trace.rebind(bound) if trace and (self._is_special or is_loading_a_callee(sys._getframe(1))) else bound


def _is_rebound(name: str, member: object) -> bool:
    """A method that assigns attributes is left alone, since it may keep a table that it makes."""
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if isinstance(function, types.FunctionType):
        return name in _CONSTRUCTORS or not names_in(function.__code__).stores
    return isinstance(function, _Cached | functools.cached_property)


@contextlib.contextmanager
def methods_rebound(classes: Iterable[type]) -> Iterator[None]:
    """Python finds a method through its class, so the class holds a stand-in for a while."""
    methods = [
        (kind, name, _Method(name, x)) for kind in classes for name, x in vars(kind).items() if _is_rebound(name, x)
    ]
    try:
        for kind, name, method in methods:
            type.__setattr__(kind, name, method)
        yield
    finally:
        for kind, name, method in methods:
            if vars(kind).get(name) is method:
                type.__setattr__(kind, name, method.original)
