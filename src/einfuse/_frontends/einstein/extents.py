"""Finds the axes of a statement and their extents, which must be known before any index can be built."""

import ast
from collections.abc import Mapping
from contextlib import suppress

from einfuse._base.errors import ProgramError
from einfuse._expr.index import Index
from einfuse._frontends.einstein.declarations import Sizes, extent_of
from einfuse._frontends.einstein.literals import calculate
from einfuse._frontends.einstein.syntax import Part, Statement, axis_name
from einfuse._tensor.ir import Tensor

_Folded = str | int | float | None  # an axis, a number, or anything else


def infer_extents(statement: Statement, tensors: Mapping[str, Tensor], sizes: Sizes) -> dict[str, Index]:
    """Every axis: those of `where` as written, then the rest by first appearance."""
    extents = {name: extent_of(written, sizes) for name, written in statement.where.items()}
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
    return {name: extents[name] for name in order}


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
