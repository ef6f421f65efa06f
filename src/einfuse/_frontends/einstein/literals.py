"""Python's arithmetic on plain numbers, kept to sizes that take no time."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from einfuse._base.errors import ProgramError

_MOST_BITS = 256
_OPERATIONS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip


def number(value: object) -> int | float:
    """`value`, if it is a real number of a workable size."""
    if not isinstance(value, int | float):
        raise ProgramError("a real number is needed here")
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise ProgramError("this number is too large")
    return value


def calculate(op: ast.AST, *operands: object) -> int | float:
    """One of Python's operators on one or two numbers."""
    numbers = [number(operand) for operand in operands]
    if type(op) not in _OPERATIONS:
        raise ProgramError("this operator is not available")
    if isinstance(op, ast.Pow | ast.LShift) and numbers[1] > _MOST_BITS and isinstance(sum(numbers), int):
        raise ProgramError("this number is too large")
    try:
        return number(_OPERATIONS[type(op)](*numbers))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ProgramError(f"cannot calculate this: {error}") from None
