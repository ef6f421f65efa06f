"""Notices when anything that a function can see, besides its arrays, has changed.

It follows names: variables of closures, globals, defaults, the attributes that any of the code names, and the items of
containers. Where it cannot see, as into a random generator or an installed package, it says that things always change.
"""

import builtins
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from einfuse._base.arrays import shared_array
from einfuse._frontends.python.jit.code import is_authors, names_in
from einfuse._frontends.python.replay import content_digest
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor

_PURE_PACKAGES = {"numpy", "einfuse", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools"}
_PURE_PACKAGES |= {"builtins", "typing", "ml_dtypes", "copy", "abc", "collections", "contextlib", "warnings"}
# Of those packages, what reads the world, or reaches what no name in the code does.
_IMPURE = {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "open", "input", "eval", "exec"}
_IMPURE |= {"getattr", "setattr", "vars", "globals", "__import__", "attrgetter", "methodcaller", "replace", "__dict__"}
IMMUTABLE = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    np.dtype,
    np.number,
    np.bool_,
    enum.Enum,
)
_INERT = (*IMMUTABLE, enum.EnumType, slice, np.finfo, np.iinfo, types.MemberDescriptorType, types.GetSetDescriptorType)
_INERT_NAMES = {"_tuplegetter", "FrozenInstanceError"}  # which named tuples and frozen dataclasses refer to
_CONTAINERS = (tuple, list, set, frozenset, dict)
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"), functools.partial: ("func", "args", "keywords"), property: ("fget",),
    staticmethod: ("__func__",), classmethod: ("__func__",), functools.cached_property: ("func",),
}  # fmt: skip
_NOT_IMPLICIT = {"__init__", "__replace__", "__annotate_func__"}  # special methods that no use of an instance calls
_GENERATED = "<string>"  # the file of the methods that `dataclass` writes
_MOST_OBJECTS = 100_000
_ABSENT = object()


class Watch:
    def __init__(self, roots: Iterable[object], package: str) -> None:
        self.is_blind = False
        self.tensors: list[Tensor] = []
        self.sizes: list[Size] = []
        self._package = package
        self._references: list[tuple[Callable[[], object], object]] = []
        self._containers: list[tuple[Any, list[object]]] = []
        self._arrays: list[tuple[object, object]] = []
        self._pending, self._attributes = list(roots), set[str]()
        self._holders: list[tuple[object, set[str]]] = []  # each with the attributes that have been followed
        self.classes: dict[type, bool] = {}  # whether the code can name each, and so call it
        self._reaches_classes = False  # through their instances
        seen: dict[int, object] = {}
        while self._pending and len(seen) < _MOST_OBJECTS:
            value = self._pending.pop()
            if not isinstance(value, _INERT) and id(value) not in seen:
                self._visit(seen.setdefault(id(value), value))
            if not self._pending:
                self._follow_attributes()
        self.is_blind |= bool(self._pending) or "__dict__" in self._attributes

    def holds(self) -> bool:
        return not self.is_blind and self.sees_no_change()

    def sees_no_change(self) -> bool:
        for get, value in self._references:
            if get() is not value:
                return False
        for container, items in self._containers:
            if not _has_only(container, items):
                return False
        return all(_state(array) == state for array, state in self._arrays)

    def undo(self) -> None:
        """Puts back the variables, attributes and items that have changed."""
        for get, value in self._references:
            if isinstance(get, functools.partial) and get() is not value:
                _put_back(get.func, get.args, value)
        for container, items in self._containers:
            if not _has_only(container, items):
                container.clear()
                half = len(items) // 2
                contents = dict(zip(items[:half], items[half:], strict=True)) if isinstance(container, dict) else items
                (container.extend if isinstance(container, list) else container.update)(contents)

    def _follow(self, get: Callable[..., object], *arguments: object) -> object:
        value = get(*arguments)
        self._references.append((functools.partial(get, *arguments), value))
        if value is not _ABSENT:
            self._pending.append(value)
        return value

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if (value if isinstance(value, type) else kind).__name__ in _INERT_NAMES:
            return
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self._references.append((lambda: value._parts, value._parts))
        elif isinstance(value, Size):
            self.sizes.append(value)
        elif hasattr(kind, "__dlpack__"):
            self._arrays.append((value, state := _state(value)))
            self.is_blind |= state is None
        elif kind in _WRAPPERS:
            self._pending += [getattr(value, name) for name in _WRAPPERS[kind]]
            self._reaches_classes |= kind is classmethod
        elif kind is types.FunctionType and is_authors(value, self._package):
            self._visit_function(value)
        elif kind is types.BuiltinFunctionType and not isinstance(value.__self__, types.ModuleType | None):
            self._pending.append(value.__self__)
        elif isinstance(value, type) and is_authors(value, self._package):
            self._visit_class(value, is_named=True)
        elif isinstance(value, types.ModuleType):
            self._holders.append((value, set()))
            self.is_blind |= not is_authors(value, self._package) and not _is_pure(value.__name__)
        elif kind is np.ufunc:
            self.is_blind |= "vectorized" in value.__name__
        elif callable(value) and hasattr(value, "__name__") and not is_authors(kind, self._package):
            module = getattr(value, "__module__", None) or ""
            if not _is_pure(module) and hasattr(value, "__wrapped__"):  # as a cache or `jit` has
                self._pending.append(value.__wrapped__)
            else:
                self.is_blind |= not _is_pure(f"{module}.{value.__name__}") or kind is np.vectorize
        else:
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        names = names_in(function.__code__)
        self._attributes |= names.attributes
        if function.__code__.co_filename != _GENERATED:
            self._reaches_classes |= "type" in names.globals or "__class__" in names.attributes
        self._references.append((lambda: function.__code__, function.__code__))
        self._holders.append((function, set()))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow(getattr, function, name)
        for cell in function.__closure__ or ():
            self._follow(_content, cell)
        for name in names.globals:
            if self._follow(function.__globals__.get, name, _ABSENT) is _ABSENT:
                self.is_blind |= name in _IMPURE and hasattr(builtins, name)
        for name in names.imports:
            self._pending.append(sys.modules.get(name) or iter(()))  # one that is relative or unloaded cannot be seen

    def _visit_class(self, kind: type, is_named: bool) -> None:
        if kind not in self.classes:
            self._holders.append((kind, set()))
        self.classes[kind] = is_named or self.classes.get(kind, False)
        self._pending += [base for base in kind.__bases__ if is_named or not is_authors(base, self._package)]

    def _visit_instance(self, value: Any) -> None:
        if isinstance(value, _CONTAINERS):
            self._containers += [] if isinstance(value, tuple | frozenset) else [(value, _items(value))]
            self._pending += _items(value)
        own = [kind for kind in type(value).__mro__ if is_authors(kind, self._package)]
        others = {kind for kind in type(value).__mro__ if kind not in own and kind.__module__ not in ("abc", "typing")}
        self.is_blind |= not others <= {object, types.SimpleNamespace, *_CONTAINERS} and not isinstance(value, dict)
        if own or isinstance(value, types.SimpleNamespace):
            self._holders.append((value, set()))
        for kind in own:
            self._visit_class(kind, is_named=False)

    def _follow_attributes(self) -> None:
        for holder, followed in self._holders:
            names = self._attributes - followed
            if isinstance(holder, type):  # Python calls special methods by itself
                methods = {name for name, x in vars(holder).items() if isinstance(x, types.FunctionType)}
                names |= {name for name in methods - _NOT_IMPLICIT if name.startswith("__")} - followed
                if self.classes[holder] or self._reaches_classes:
                    names |= {"__init__"} - followed
            followed |= names
            if isinstance(holder, types.ModuleType) and not is_authors(holder, self._package):
                self.is_blind |= any(name in _IMPURE and name != "__dict__" and hasattr(holder, name) for name in names)
                continue
            is_instance = not isinstance(holder, types.ModuleType | type | types.FunctionType)
            for name in names:
                if is_instance or _stored(holder, name) is not _ABSENT:
                    self._follow(_stored, holder, name)


def _is_pure(name: str) -> bool:
    parts = name.split(".")
    return (parts[0] in _PURE_PACKAGES or parts[:2] == ["scipy", "special"]) and _IMPURE.isdisjoint(parts)


def _stored(holder: object, name: str) -> object:
    """An attribute that the holder itself has. No property is run."""
    if isinstance(getattr(type(holder), name, None), types.MemberDescriptorType):
        return getattr(holder, name, _ABSENT)
    return getattr(holder, "__dict__", {}).get(name, _ABSENT)


def _put_back(get: Any, arguments: tuple[Any, ...], value: object) -> None:
    holder, name = (arguments[0], "cell_contents") if get is _content else arguments[:2]
    if isinstance(variables := getattr(get, "__self__", None), dict):
        variables.pop(holder) if value is _ABSENT else variables.update({holder: value})
    else:
        base: Any = type if isinstance(holder, type) else object
        base.__delattr__(holder, name) if value is _ABSENT else base.__setattr__(holder, name, value)


def _has_only(container: Any, items: list[object]) -> bool:
    return len(now := _items(container)) == len(items) and all(map(operator.is_, now, items))


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _items(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _state(value: object) -> object:
    """None for an array whose bytes do not say what it holds."""
    try:
        array = shared_array(value)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
    if array.dtype.hasobject or type(array) not in (np.ndarray, np.memmap):
        return None
    return array.dtype, array.shape, array.strides, content_digest(array.T if array.flags.f_contiguous else array)
