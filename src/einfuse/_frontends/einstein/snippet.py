"""Parses pieces of text as Python, and makes errors that point into them."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from einfuse._base.errors import ProgramError

_WIDEST_LINE = 160


class PlacedError(ProgramError):
    """Its message already shows the place."""


def error_at(text: str, offset: int, message: str) -> PlacedError:
    """`message`, over the line of `text` that holds `offset` and a caret under that place."""
    start = text.rfind("\n", 0, offset) + 1
    line, column = text[start:].partition("\n")[0].replace("\t", " "), offset - start
    if len(line) > _WIDEST_LINE:
        left = max(min(column - _WIDEST_LINE // 2, len(line) - _WIDEST_LINE), 0)
        before, after = "..." * (left > 0), "..." * (left + _WIDEST_LINE < len(line))
        line, column = before + line[left : left + _WIDEST_LINE] + after, column - left + len(before)
    return PlacedError(f"{message}\n    {line}\n    {' ' * column}^")


class Snippet:
    """`code`, which stands at `start` in `text`, as Python statements (`body`). Nothing in it is ever run."""

    def __init__(self, text: str, start: int, code: str) -> None:
        self.text, self._code = text, code.lstrip()
        self._start = start + len(code) - len(self._code)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.body = ast.parse(self._code).body
        except SyntaxError as error:
            place = self._line_start(error.lineno or 1) + max((error.offset or 1) - 1, 0)
            raise error_at(text, min(self._start + place, len(text)), f"syntax error: {error.msg}") from None
        except ValueError as error:
            raise error_at(text, self._start, f"syntax error: {error}") from None
        except (RecursionError, MemoryError):
            raise error_at(text, self._start, "this is nested too deeply; split it into several statements") from None

    def _line_start(self, number: int) -> int:
        return sum(len(line) + 1 for line in self._code.split("\n")[: number - 1])

    def offset(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        """Where in `text` to point for `node`: at its operator or method if it has one, else at its start."""
        line, column, skipped = node.lineno, node.col_offset, ""
        match node:
            case (
                ast.BinOp(left=before)
                | ast.Compare(left=before)
                | ast.BoolOp(values=[before, *_])
                | ast.IfExp(body=before)
                | ast.Attribute(value=before)
                | ast.Call(func=ast.Attribute(value=before))
            ):
                line, column, skipped = before.end_lineno or line, before.end_col_offset or column, r"[\s).]*"
        start = self._line_start(line)
        start += len(self._code[start:].encode()[:column].decode(errors="ignore"))  # Python counts bytes
        gap = re.compile(skipped).match(self._code, start)
        return self._start + (gap.end() if gap else start)

    def error(self, node: ast.expr | ast.stmt | ast.keyword, message: str) -> PlacedError:
        return error_at(self.text, self.offset(node), message)

    @contextmanager
    def blaming(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Give the place of `node` to errors that have none."""
        try:
            yield
        except PlacedError:
            raise
        except ProgramError as error:
            raise self.error(node, str(error)) from None


def bottom_up(root: ast.expr, operands: Callable[[ast.expr], Sequence[ast.expr]]) -> Iterator[ast.expr]:
    """The nodes in Python's order of evaluation. Does not recurse, since a long sum is a deep tree."""
    stack = [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        else:
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(operands(node))]
