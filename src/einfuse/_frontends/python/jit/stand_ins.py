"""What takes the place of Python's built-in functions, and of others that have no protocol, in a traced function."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from einfuse._frontends.python.dispatch import Value, call, implementations, xp
from einfuse._frontends.python.operands import has_tensors, is_weak
from einfuse._frontends.python.record import leaves
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor


def _example(value: object) -> object:
    return value._example if isinstance(value, Tensor) else 0 if isinstance(value, Size) else value


def _is_from_data(value: object) -> bool:
    return isinstance(value, Tensor) and value._is_from_data


def _extreme(builtin: Any, is_better: np.ufunc) -> Callable[..., Value]:
    def extreme(*args: Value, **options: Any) -> Value:
        if options or len(args) < 2 or not any(map(_is_from_data, args)) or any(map(np.ndim, args)):
            return builtin(*args, **options)
        best: Tensor = functools.reduce(
            lambda a, b: xp.where(is_better(b, a), b, a)[()] if has_tensors((a, b)) else builtin(a, b), args
        )
        best._is_weak = all(map(is_weak, args))
        return best

    return extreme


class _Subscripted:
    """`np.r_` and its like."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, key: Value) -> Value:
        if not has_tensors(key):
            return self._original[key]
        return call(type(self._original), *(key if isinstance(key, tuple) else [key]))


_STAND_INS: dict[int, object] = {
    id(len): lambda x: x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x),
    id(isinstance): lambda x, kinds: isinstance(_example(x), kinds) or type(x) in leaves(kinds),
    id(hasattr): lambda x, name: hasattr(_example(x), name),
    id(max): _extreme(max, np.greater),
    id(min): _extreme(min, np.less),
    **{id(x): _Subscripted(x) for x in (np.r_, np.c_, np.mgrid, np.ogrid)},
}


def stand_in_for(value: object) -> object:
    """None if it needs none."""
    if isinstance(value, types.FunctionType) and str(value.__module__).startswith("scipy.special"):
        name = f"scipy.special.{value.__name__}"
        if name in implementations():
            return functools.wraps(value)(
                lambda *x, **y: call(name, *x, **y) if has_tensors((x, y)) else value(*x, **y)
            )
    return _STAND_INS.get(id(value))


def conversion(kind: Any) -> Any:
    """For a call of a type, such as `float(x)`, `np.float32(x)` or `type(x)`."""

    def convert(*args: Value, **options: Any) -> Value:
        if options or len(args) != 1 or not isinstance(x := args[0], Tensor | Size):
            return kind(*args, **options)
        if kind is type:
            return type(_example(x))
        if issubclass(kind, np.generic):
            array = call(np.asarray, x, kind)
            return array if array.ndim else array[()]
        if type(_example(x)) is kind:
            return x
        return call(kind, x) if _is_from_data(x) else kind(x)

    return convert if kind in (type, float, int, bool) or issubclass(kind, np.number | np.bool_) else kind
