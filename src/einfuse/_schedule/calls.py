"""Steps as plain data: the name of a `Schedule` method, then its arguments. Records store this form.

An index is a number, or Python text over the stage's axes and the kernel's sizes. The text is parsed, never executed.
"""

import ast
import functools
import operator
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import LARGEST_SIZE, Atom, Index, Var, as_index, maximum, minimum
from einfuse._schedule import steps
from einfuse._schedule.keys import size_names, spell
from einfuse._schedule.nest import Kind, Nest
from einfuse._schedule.steps import Step
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.kernel import Kernel

Call = list[Any]
Names = Mapping[Atom, str]  # of the sizes

_STEPS: dict[str, type[Step]] = {
    "split": steps.Split,
    "follow_split": steps.FollowSplit,
    "follow_fused_split": steps.FollowFusedSplit,
    "fuse": steps.Fuse,
    "reorder": steps.Reorder,
    "annotate": steps.Annotate,
    "pragma": steps.Pragma,
    "storage_align": steps.StorageAlign,
    "compute_at": steps.ComputeAt,
    "compute_with": steps.ComputeWith,
    "compute_inline": steps.Inline,
    "compute_root": steps.ComputeRoot,
    "cache_read": steps.CacheRead,
    "cache_write": steps.CacheWrite,
    "rfactor": steps.Rfactor,
    "pack": steps.Pack,
    "prefetch": steps.Prefetch,
    "double_buffer": steps.DoubleBuffer,
    "tensorize": steps.Tensorize,
}
_METHODS = {step: name for name, step in _STEPS.items()}
_OPERATORS: dict[object, Callable[[Index, Index], Index]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod, "min": minimum, "max": maximum,
}  # fmt: skip
_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def encode(step: Step, sizes: Names) -> Call:
    def plain(value: object) -> object:
        if isinstance(value, Index):
            return spell(value, {**{x: x.name for x in value.vars}, **sizes}) if value.value is None else value.value
        return list(map(plain, value)) if isinstance(value, tuple) else str(value) if isinstance(value, Kind) else value

    given = list(fields(step))
    while getattr(step, given[-1].name) == given[-1].default:
        given.pop()
    return [_METHODS[type(step)], *(plain(getattr(step, field.name)) for field in given)]


def decode(call: object, nest: Nest, sizes: Names) -> Step:
    """The step that a call makes on this nest."""
    match call:
        case [str(name), *arguments] if name in _STEPS and 0 < len(arguments) <= len(fields(_STEPS[name])):
            kind = _STEPS[name]
        case _:
            raise ScheduleError(f"{call!r} is not a schedule step")
    scope: dict[str, Atom] = {size.name: size for size in sizes if isinstance(size, Var)}
    scope |= {alias: size for size, alias in sizes.items()}
    if kind is steps.Prefetch and isinstance(arguments[0], str):
        scope |= {axis.name: axis for axis in nest[arguments[0]].stage.all_axes}
    values = []
    for field, argument in zip(fields(kind), arguments, strict=False):
        try:
            values.append(_typed(argument, _hints(kind)[field.name], scope))
        except (TypeError, ValueError, SyntaxError, RecursionError):
            choices = f"; use one of {', '.join(Kind)}" * (field.name == "kind")
            raise ScheduleError(f"{argument!r} is not valid as the {field.name} of {name}{choices}") from None
    try:
        return kind(*values)
    except TypeError:
        raise ScheduleError(f"{call!r} lacks arguments") from None


def stored_steps(kernel: Kernel, calls: Iterable[object], target: AnyTarget) -> tuple[Step, ...]:
    """The steps of a record, which must give a nest that the target can run."""
    nest, sizes, decoded = Nest.of(kernel), size_names(kernel), []
    for call in calls:
        decoded.append(decode(call, nest, sizes))
        nest = decoded[-1].apply(nest)
    steps.runnable(nest, target)
    return tuple(decoded)


def _typed(value: Any, hint: Any, scope: Mapping[str, Atom]) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for part in sorted(parts, key=lambda part: part is Index):
            try:
                return _typed(value, part, scope)
            except TypeError:
                continue
    elif origin is tuple and isinstance(value, list | tuple):
        each = [parts[0]] * len(value) if parts[-1] is ... else parts
        return tuple(_typed(item, part, scope) for item, part in zip(value, each, strict=True))
    elif hint is Index:
        return _parsed(ast.parse(value.strip(), mode="eval").body, scope) if isinstance(value, str) else _number(value)
    elif hint is int:
        return _number(value).value
    elif hint is Kind:
        return Kind(value)
    elif origin is None and isinstance(value, hint):
        return value
    raise TypeError


def _number(value: Any) -> Index:
    if isinstance(value, bool) or abs(operator.index(value)) > LARGEST_SIZE:
        raise TypeError
    return as_index(value)


def _parsed(node: ast.expr, scope: Mapping[str, Atom]) -> Index:
    match node:
        case ast.Constant(value):
            return _number(value)
        case ast.Name(name):
            if name not in scope:
                raise ScheduleError(f"an index here can use {', '.join(scope) or 'only numbers'}, but not {name}")
            return scope[name].index
        case ast.UnaryOp(ast.USub(), operand):
            return -_parsed(operand, scope)
        case ast.BinOp(a, operation, b) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_parsed(a, scope), _parsed(b, scope))
        case ast.Call(ast.Name("min" | "max" as name), [a, b], []):
            return _OPERATORS[name](_parsed(a, scope), _parsed(b, scope))
    raise ValueError
