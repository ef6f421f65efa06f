"""PyTorch's symbolic integers, as indices and as numbers."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves

from einfuse._expr.index import Index, Size, as_index, maximum, minimum

_USUAL_SIZE = 64
_ANY_OPERANDS: dict[str, Callable[[Index, Index], Index]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": maximum,
    "Min": minimum,
}
_POSITIVE_DIVISOR: dict[str, Callable[[Index, Index], Index]] = {
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


def expression(value: Any) -> Any:
    """A number or a symbolic scalar, in SymPy's terms."""
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(value)


def integers_in(value: Any) -> Iterator[Any]:
    """The expressions for the symbolic integers that a node's value holds, as such or in its tensors' geometry."""
    for leaf in tree_leaves(value):
        is_strided = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        for number in (*leaf.shape, *leaf.stride()) if is_strided else [leaf]:
            if isinstance(number, torch.SymInt):
                yield number.node.expr


def examples(numbers: Sequence[Any]) -> list[int]:
    """Values that these integers may have together. Unlike `int`, this does not make PyTorch guard them."""
    hints = [number.node.hint if isinstance(number, torch.SymInt) else number for number in numbers]
    if None not in hints:
        return hints
    return [int(e.xreplace(dict.fromkeys(e.free_symbols, _USUAL_SIZE))) for e in map(expression, numbers)]


def evaluator(expr: Any, symbols: Sequence[Any]) -> Callable[..., int]:
    """A function from the symbols' values to the expression's."""

    @functools.lru_cache(1024)
    def evaluate(*values: int) -> int:
        return int(expr.xreplace(dict(zip(symbols, map(sympy.sympify, values), strict=True))))

    return evaluate


class Sizes:
    """What is not an index expression becomes a `Size`. `definitions` says what each is, for the caller to feed."""

    def __init__(self) -> None:
        self.definitions: dict[Index, Any] = {}
        self._known: dict[Any, Index] = {}

    def index(self, number: Any) -> Index:
        return as_index(number) if isinstance(number, int) else self.convert(number.node.expr)

    def convert(self, expr: Any) -> Index:
        if expr not in self._known:
            self._known[expr] = self._converted(expr)
        return self._known[expr]

    def _converted(self, expr: Any) -> Index:
        kind = type(expr).__name__
        if expr.is_Integer:
            return as_index(int(expr))
        if all(operand.is_integer for operand in expr.args):
            if kind in _ANY_OPERANDS:
                return functools.reduce(_ANY_OPERANDS[kind], map(self.convert, expr.args))
            if kind in _POSITIVE_DIVISOR and expr.args[1].is_nonnegative:
                return _POSITIVE_DIVISOR[kind](*map(self.convert, expr.args))
            if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
                return functools.reduce(operator.mul, [self.convert(expr.base)] * int(expr.exp))
        if expr.is_nonnegative:
            return self.size(expr)
        # A size cannot be negative. Where this is an extent after all, the guard on its stage tells the compiler so.
        return self.size(sympy.Max(expr, 0, evaluate=False)) - self.size(sympy.Max(-expr, 0, evaluate=False))

    def size(self, expr: Any) -> Index:
        """A size of its own for an expression that is never negative."""
        size = Size(str(expr).replace("{", "(").replace("}", ")")).index
        self.definitions[size] = expr
        return size
