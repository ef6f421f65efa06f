"""Evaluates the Python around the statements: assignments, then one call of `einstein_v2`."""

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from einfuse._base.errors import ProgramError
from einfuse._frontends.einstein.literals import calculate, number
from einfuse._frontends.einstein.snippet import Snippet, bottom_up, error_at

_PARAMETERS = ("exprss", "input_dict", "extra_outputs")
_BUDGET = 1 << 24  # characters and items that the whole wrapper may make
_LONGEST_NUMBER = 400  # characters, as `%f` prints the largest float
_FUNCTIONS: dict[str, Any] = {"int": int, "max": max, "min": min}


@dataclass(frozen=True)
class Call:
    """The values of the arguments. `nodes` says where in `snippet` each parameter's came from."""

    statements: str
    input_dict: object
    extra_outputs: tuple[str, ...]
    snippet: Snippet
    nodes: dict[str, ast.expr]


def evaluate_wrapper(text: str) -> Call:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).strip()
    if not text.startswith("- "):
        raise error_at(text, 0, 'an einstein_v2 program begins with "- ", as in: - einstein_v2("y[N] = ...", {...})')
    snippet = Snippet(text, 2, text[2:])
    evaluator, calls = _Evaluator(snippet), list[Call]()
    for statement in snippet.body:
        match statement:
            case ast.Assign():
                value = evaluator.evaluate(statement.value)
                for target in statement.targets:
                    evaluator.assign(target, value)
            case ast.Expr(ast.Call(ast.Name("einstein_v2")) as call) if not calls:
                calls.append(_bind(call, evaluator))
            case _:
                raise snippet.error(statement, "only assignments and one call of einstein_v2 are allowed")
    if not calls:
        raise error_at(text, len(text), "the program never calls einstein_v2")
    return calls[0]


def _bind(call: ast.Call, evaluator: "_Evaluator") -> Call:
    snippet = evaluator.snippet
    if len(call.args) > len(_PARAMETERS):
        raise snippet.error(call.args[len(_PARAMETERS)], "einstein_v2 takes at most three positional arguments")
    nodes = dict(zip(_PARAMETERS, call.args, strict=False))
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in nodes:
            raise snippet.error(keyword, "give each argument once, by position or by name")
        if keyword.arg in _PARAMETERS:
            nodes[keyword.arg] = keyword.value
    for name in _PARAMETERS[:2]:
        if name not in nodes:
            raise snippet.error(call, f"einstein_v2 lacks its argument {name}")
    statements, inputs, extra = (evaluator.evaluate(nodes[name]) if name in nodes else None for name in _PARAMETERS)
    if not isinstance(statements, str):
        raise snippet.error(nodes["exprss"], "the statements must be a string")
    if extra is not None and not (isinstance(extra, list | tuple) and all(isinstance(name, str) for name in extra)):
        raise snippet.error(nodes["extra_outputs"], "extra_outputs must be a list of names")
    return Call(statements, inputs, tuple(extra or ()), snippet, nodes)


def _operands(node: ast.expr) -> Sequence[ast.expr]:
    children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return [child for child in children if isinstance(child, ast.expr)]


class _Evaluator:
    def __init__(self, snippet: Snippet) -> None:
        self.snippet = snippet
        self._variables: dict[str, object] = {}
        self._budget = _BUDGET

    def assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = value
        elif not isinstance(target, ast.Tuple | ast.List):
            raise self.snippet.error(target, "only names can be assigned to")
        elif not isinstance(value, list | tuple) or len(value) != len(target.elts):
            raise self.snippet.error(target, f"these names need {len(target.elts)} values")
        else:
            for inner, item in zip(target.elts, value, strict=True):
                self.assign(inner, item)

    def evaluate(self, root: ast.expr) -> object:
        values: dict[ast.expr, object] = {}
        for node in bottom_up(root, _operands):
            with self.snippet.blaming(node):
                try:
                    values[node] = self._node(node, [values.pop(operand) for operand in _operands(node)])
                except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                    raise ProgramError(f"cannot evaluate this: {error}") from None
        return values[root]

    def _node(self, node: ast.expr, args: list[Any]) -> object:
        match node:
            case ast.Constant(str() | None):
                return node.value
            case ast.Constant():
                return number(node.value)
            case ast.Name(name):
                if name not in self._variables:
                    raise ProgramError(f"{name} is not defined")
                return self._variables[name]
            case ast.List():
                return args
            case ast.Tuple():
                return tuple(args)
            case ast.Dict(keys) if None not in keys and all(isinstance(key, str) for key in args[: len(keys)]):
                return dict(zip(args[: len(keys)], args[len(keys) :], strict=True))
            case ast.Subscript() if isinstance(args[1], int | str):
                return args[0][args[1]]
            case ast.Call(ast.Name(name), keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(number, args))
            case ast.JoinedStr():
                self._spend(sum(map(len, args)))
                return "".join(args)
            case ast.FormattedValue():
                value, spec = args[0], args[1] if node.format_spec else ""
                self._spend_on_format([spec], [value])
                return format(value if node.conversion < 0 else f"%{node.conversion:c}" % value, spec)
            case ast.BinOp(op=op) if any(isinstance(arg, str | list | tuple) for arg in args):
                return self._sequence_operator(op, *args)
            case ast.BinOp(op=op) | ast.UnaryOp(op=op):
                return calculate(op, *args)
        raise ProgramError("this is not allowed here: use numbers, strings, lists, dicts, names and arithmetic")

    def _sequence_operator(self, op: ast.AST, a: Any, b: Any) -> object:
        match op:
            case ast.Add():
                self._spend(len(a) + len(b))
                return a + b
            case ast.Mult():
                count, sequence = (a, b) if isinstance(a, int) else (b, a)
                self._spend(max(int(number(count)), 0) * len(sequence))
                return sequence * count
            case ast.Mod() if isinstance(a, str):
                values = b if isinstance(b, tuple) else (b,)
                self._spend(len(a))
                self._spend_on_format(re.findall(r"%([-+ #\d.*]*).", a), values)
                return a % values
        raise ProgramError("this operator is not available on strings and lists")

    def _spend_on_format(self, specs: Sequence[str], values: Iterable[object]) -> None:
        if any("*" in spec for spec in specs):
            raise ProgramError("a format cannot hold *")
        self._spend(sum(int(width) for spec in specs for width in re.findall(r"\d+", spec)))
        for value in values:
            if not isinstance(value, str | int | float):
                raise ProgramError("only numbers and strings can be formatted")
            self._spend(len(value) if isinstance(value, str) else _LONGEST_NUMBER)

    def _spend(self, amount: int) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise ProgramError("this makes too long a string or list")
