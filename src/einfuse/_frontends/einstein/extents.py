"""Finds the axes of a statement and their extents, which must be known before any index can be built."""

import ast
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress

from einfuse._base.errors import ProgramError
from einfuse._expr.guard import Guard
from einfuse._expr.index import LARGEST_SIZE, Index, as_index, is_nonneg, maximum, minimum
from einfuse._frontends.einstein.declarations import Sizes, extent_of
from einfuse._frontends.einstein.literals import calculate
from einfuse._frontends.einstein.syntax import Part, Statement, axis_name
from einfuse._tensor.ir import Tensor

_Folded = str | int | float | None  # an axis, a number, or anything else
_MOST_TERMS = 16
_ON_SIZES: dict[type[ast.AST], Callable[[Index, Index], Index]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
}  # fmt: skip


def infer_extents(
    statement: Statement, tensors: Mapping[str, Tensor], sizes: Sizes
) -> tuple[dict[str, Index], list[Guard]]:
    """Every axis: those of `where` as written, then the rest by first appearance. Derived extents need guards."""
    guards: list[Guard] = []
    extents = {
        name: _derived(written, tensors, sizes, guards) if isinstance(written, Part) else extent_of(written, sizes)
        for name, written in statement.where.items()
    }
    parts = (statement.left, statement.right)
    for part in parts if statement.is_scatter else parts[1:]:
        _infer_from_reads(part, tensors, extents)
    order = list(statement.where)
    for part in parts:
        for node in part.nodes():
            if name := axis_name(node):
                if name not in extents:
                    raise part.snippet.error(node, f"no read gives the axis {name} an extent; add: where {name} in 8")
                order.append(name)
    return {name: extents[name] for name in order}, guards


def _derived(part: Part, tensors: Mapping[str, Tensor], sizes: Sizes, guards: list[Guard]) -> Index:
    def require(nonneg: Index, message: str, shown: Index) -> None:
        if is_nonneg(-1 - nonneg):
            raise ProgramError(message.format(shown))
        if not is_nonneg(nonneg):
            guards.append(Guard(nonneg, f"in `{ast.unparse(part.root)}`, {message}", (shown,)))

    def evaluate(node: ast.expr) -> Index:
        match node:
            case ast.Constant(int(number)) if abs(number) <= LARGEST_SIZE:
                return as_index(number)
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -found[operand]
            case ast.BinOp(left, operation, right) if type(operation) in _ON_SIZES:
                if isinstance(operation, ast.FloorDiv | ast.Mod):
                    require(found[right] - 1, "a divisor must be positive, not {}", found[right])
                return _ON_SIZES[type(operation)](found[left], found[right])
            case ast.Call(ast.Name("min" | "max" as name), [a, b], []):
                return (minimum if name == "min" else maximum)(found[a], found[b])
            case ast.Call(ast.Attribute(ast.Name(name), "val"), [ast.Constant(int(axis))], []):
                if axis < (tensor := tensor_named(name, tensors)).rank:
                    return tensor.shape[axis]
        known = ", ".join(sizes) or "none"
        raise ProgramError(f"an extent takes whole numbers, + - * // % min max, t.val(0) and sizes (here: {known})")

    found: dict[ast.expr, Index] = {}
    named = {node.value for node in ast.walk(part.root) if isinstance(node, ast.Attribute)}
    for node in part.nodes():
        if node not in named:
            with part.snippet.blaming(node):
                found[node] = evaluate(node)
                if (
                    len(found[node].terms) > _MOST_TERMS
                    or found[node].level > _MOST_TERMS
                    or found[node].lo > LARGEST_SIZE
                ):
                    raise ProgramError("this extent is too large or too involved")
    with part.snippet.blaming(part.root):
        require(found[part.root], "an extent cannot be {}", found[part.root])
    return found[part.root]


def tensor_named(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    if not name[0].islower():
        raise ProgramError(f"{name} cannot name a tensor, which starts with a lower-case letter")
    if name not in tensors:
        raise ProgramError(f"undefined tensor {name}; known here: {', '.join(tensors) or 'none'}")
    return tensors[name]


def _infer_from_reads(part: Part, tensors: Mapping[str, Tensor], extents: dict[str, Index]) -> None:
    folded: dict[ast.expr, _Folded] = {}
    for node in part.nodes():
        folded[node] = _fold(node, folded)
        if access := part.access(node):
            name, subscripts = access
            with part.snippet.blaming(node):
                tensor = tensor_named(name, tensors)
                if subscripts and len(subscripts) != tensor.rank:
                    raise ProgramError(f"{name} has rank {tensor.rank}, not {len(subscripts)} ({tensor})")
            for subscript, extent in zip(subscripts, tensor.shape, strict=False):
                if isinstance(axis := folded[subscript], str):
                    extents.setdefault(axis, extent)


def _fold(node: ast.expr, folded: Mapping[ast.expr, _Folded]) -> _Folded:
    """`X * 1 + 0` -> `X`. The language fixes which forms count, so the index algebra would find too many."""
    # Bad arithmetic is reported when the statement is evaluated.
    with suppress(ProgramError):
        match node:
            case ast.Constant(int() | float() as value):
                return value
            case ast.UnaryOp(op, operand):
                return calculate(op, folded[operand])
            case ast.BinOp(left, operation, right):
                match folded[left], operation, folded[right]:
                    case (str(axis), ast.Add() | ast.Sub(), 0) | (0, ast.Add(), str(axis)):
                        return axis
                    case (str(axis), ast.Mult() | ast.Div() | ast.FloorDiv(), 1) | (1, ast.Mult(), str(axis)):
                        return axis
                return calculate(operation, folded[left], folded[right])
    return axis_name(node)
