"""`einfuse.jit`."""

from __future__ import annotations

import functools
import sys
import textwrap
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from einfuse._api.compile import compile_module, settings_for
from einfuse._api.module import Module
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._expr.memo import compiling
from einfuse._frontends.python.jit.arguments import Arguments
from einfuse._frontends.python.jit.tracer import Result, Traced, Tracer
from einfuse._frontends.python.jit.trees import unflatten
from einfuse._frontends.python.known import joined
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.tracing import ACTIVE

P = ParamSpec("P")
R = TypeVar("R")
_MOST_SIGNATURES, _MOST_TRACES, _MOST_MODULES = 256, 32, 64

_Variant = tuple[Traced, Module | None]  # a function that returns no array needs no module


class Jitted(Generic[P, R]):
    """A function that is traced and compiled at its first call with each kind of arguments."""

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        if not callable(function):
            raise InputError(f"jit takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._tracer = function, options, Tracer(function)
        self._variants: dict[Hashable, list[_Variant]] = {}
        self._modules: dict[str, Module] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R
        if ACTIVE.get() or (arguments := Arguments(args, kwargs)).has_tensors:
            result = self._tracer.inline(args, kwargs)
            return result
        traced, module = self._variant(arguments)
        arrays: Any = ()
        if module is not None:
            arrays = module(*[_feed(arguments, x) if isinstance(x, int) else x for x in traced.feeds])
        computed = iter(arrays if isinstance(arrays, tuple) else [arrays])
        leaves = [_result(next(computed), x, arguments) if isinstance(x, Result) else x for x in traced.results]
        result = unflatten(traced.structure, iter(leaves))
        return result

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> list[Tensor]:
        """The arrays that it returns for arguments like these, as a program for `compile`, `Schedule` or `tune`."""
        with compiling():
            recording = Tracer(self._function).trace(Arguments(args, kwargs), is_general=False).recording
        return list(map(Tensor, recording.outputs.values()))

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The kernels that a first call with these arguments runs, with their source lines, stages and loops."""
        kernels = compile_module(self.trace(*args, **kwargs), None, settings_for(**self._options)).kernels
        return "\n\n".join(f"kernel {n}\n{textwrap.indent(x.explanation, '  ')}" for n, x in enumerate(kernels))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name where that finds it, as functions are pickled."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self._function, self._options)

    def _variant(self, arguments: Arguments) -> _Variant:
        for variant in self._variants.get(arguments.signature, ()):
            if variant[0].serves(arguments) and variant[0].watch.holds():
                return variant
        with compiling():
            traced = self._tracer.trace(arguments)
            try:
                module = self._module(traced)
            except UnsupportedError:
                if not traced.trace.sizes:
                    raise
                module = self._module(traced := traced.pinned())
            others = [x for x in self._variants.pop(arguments.signature, ()) if not x[0].serves(arguments)]
            self._variants[arguments.signature] = [*others[1 - _MOST_TRACES :], (traced, module)]
            _trim(self._variants, _MOST_SIGNATURES)
        return traced, module

    def _module(self, traced: Traced) -> Module | None:
        recording = traced.recording
        if not recording.outputs:
            return None
        module = self._modules.pop(recording.digest, None)
        self._modules[recording.digest] = module or compile_module(recording, None, settings_for(**self._options))
        _trim(self._modules, _MOST_MODULES)
        return self._modules[recording.digest]


def _trim(entries: dict[Any, Any], most: int) -> None:
    if len(entries) > most:
        del entries[next(iter(entries))]


def _feed(arguments: Arguments, place: int) -> Array:
    array = arguments.arrays[place] if place in arguments.arrays else np.array(arguments.floats[place])
    if array.dtype.kind != "c":
        return array
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")[..., None].view(f"f{array.itemsize // 2}")


def _result(array: Array, result: Result, arguments: Arguments) -> Any:
    array = joined(array) if result.is_complex else array
    if result.is_weak:
        return array.item()
    if not arguments.has_torch:
        return array[()] if result.is_scalar else array
    torch = sys.modules["torch"]
    is_bfloat16 = array.dtype.kind == "V"
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Compile a function that is written in NumPy. The options, such as `threads`, are those of `einfuse.compile`.

    It takes NumPy and PyTorch arrays, and gives what the function would. What cannot be compiled is an `einfuse.Error`
    that names the line.
    """
    if unknown := options.keys() - {"target", "threads", "records", "precision"}:
        raise InputError(f"jit has no option {min(unknown)!r}")
    options = {"target": "cpu", "threads": None} | options
    return functools.partial(Jitted, options=options) if function is None else Jitted(function, options)
