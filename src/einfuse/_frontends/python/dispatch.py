"""Finds what a NumPy function means for tensors."""

import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from einfuse._base.errors import Error, ProgramError, UnsupportedError
from einfuse._frontends.python.tracing import refused

Value = Any  # what NumPy's functions take and give: a tensor, an array, a number, a size, or nested lists of those
xp: Any = np  # NumPy's annotations do not know that its functions give tensors for tensors
_Function = TypeVar("_Function", bound=Callable[..., Any])
_implementations: dict[object, Callable[..., Any]] = {}


def implements(*functions: object) -> Callable[[_Function], _Function]:
    def register(implementation: _Function) -> _Function:
        _implementations.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


@functools.cache
def implementations() -> dict[object, Callable[..., Any]]:
    """Loaded at the first use, so that a start that only runs a model does not pay for them."""
    importlib.import_module("einfuse._frontends.python.vocabulary")
    return _implementations


def call(function: Any, /, *args: Any, **kwargs: Any) -> Value:
    """`function` on tensors. Every use of a tensor comes through here, so no refusal goes unnoticed.

    In place of a function, "operator", "ufunc" or "function" names the protocol by which the next argument came.
    A function of a package that need not be installed goes by its full name.
    """
    implementation = implementations()[function]
    kwargs.pop("subok", None)
    out = None if "out" in _signature(implementation).parameters else kwargs.pop("out", None)
    try:
        _signature(implementation).bind(*args, **kwargs)
    except TypeError as error:
        raise refused(
            UnsupportedError(f"{name_of(function, args)} cannot be compiled with these arguments: {error}")
        ) from None
    try:
        result = implementation(*args, **kwargs)
        if out is not None:
            call(operator.setitem, out, ..., result)
    except Error as error:
        raise refused(error) from None
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:  # from NumPy, which checks axes and types
        raise refused(ProgramError(f"{name_of(function, args)}: {error}")) from error
    return result if out is None else out


_signature = functools.cache(inspect.signature)


def name_of(function: Any, args: Sequence[Any] = ()) -> str:
    function = args[0] if function in ("operator", "ufunc", "function") else function
    if isinstance(function, str):
        return function
    module = getattr(function, "__module__", None) or ""
    return f"{module}.{function.__name__}" if module.startswith("numpy") else str(function.__name__)
