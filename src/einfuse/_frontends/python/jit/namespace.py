"""Lets the author's functions see tensors where NumPy has no protocol: `np.asarray(x)`, `np.zeros(x.shape)`, `len(x)`.

Each runs as a copy whose globals are looked up through a `Namespace`. NumPy itself is never patched.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from einfuse._frontends.python.dispatch import Value, call, implementations
from einfuse._frontends.python.jit.code import is_authors, names_in
from einfuse._frontends.python.operands import as_array, constant_of, has_tensors
from einfuse._frontends.python.record import leaves
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor

SHARED = "the caller would see a write to this array; write to a .copy() of it, and return that"


def _length(value: Any) -> Value:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _is_instance(value: object, kinds: Any) -> bool:
    """Of what the tensor or the size stands for."""
    if isinstance(value, Tensor):
        like = np.zeros((), value.dtype)
        return isinstance(value, kinds) or isinstance(
            like.item() if value._is_weak else like[()] if value._is_scalar else like, kinds
        )
    return isinstance(value, kinds) or (isinstance(value, Size) and isinstance(0, kinds))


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
        if isinstance(value, types.MethodType):
            return types.MethodType(self.rebind(value.__func__), value.__self__)
        if type(value) is functools.partial:
            return functools.partial(self.rebind(value.func), *value.args, **value.keywords)
        if isinstance(value, types.FunctionType) and is_authors(value, self._package):
            return value if names_in(value.__code__).rebinds else self._copy(value)
        if isinstance(value, types.ModuleType):
            is_followed = value.__name__.partition(".")[0] == "numpy" or is_authors(value, self._package)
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
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                cell.cell_contents = self.rebind(original.cell_contents)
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


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], rebind: Callable[[Any], Any]) -> None:
        super().__init__(
            {name: real[name] for name in ("__builtins__", "__name__", "__package__", "__spec__") if name in real}
        )
        self._real, self._rebind = real, rebind

    def __missing__(self, name: str) -> Any:
        return (
            self._rebind(self._real[name]) if name in self._real else {"len": _length, "isinstance": _is_instance}[name]
        )


class _Module:
    def __init__(self, module: types.ModuleType, rebind: Callable[[Any], Any]) -> None:
        vars(self).update(_module=module, _rebind=rebind)

    def __getattr__(self, name: str) -> Any:
        return self._rebind(getattr(self._module, name))

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)
