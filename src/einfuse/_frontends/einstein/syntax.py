"""Cuts text into statements, and each statement into its left side, assignment, right side and `where` clause."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from einfuse._base.errors import ProgramError
from einfuse._frontends.einstein.declarations import Dimension, dimension
from einfuse._frontends.einstein.snippet import Snippet, bottom_up, error_at

_FORM = "a statement has the form name[AXES] = expression"


@dataclass(frozen=True)
class Part:
    """One expression of a statement."""

    snippet: Snippet
    root: ast.expr

    def nodes(self) -> Iterator[ast.expr]:
        return bottom_up(self.root, operands)

    def access(self, node: ast.expr) -> tuple[str, Sequence[ast.expr]] | None:
        """The tensor and subscripts of `t[...]`."""
        match node:
            case ast.Subscript(ast.Name(name)):
                return name, operands(node)
            case ast.Call(ast.Name(name), [], []):
                # `t[]` is not Python, so it was parsed as `t()`.
                after = self.snippet.text[self.snippet.offset(node) + len(name) :]
                return (name, ()) if after.lstrip().startswith("[") else None
        return None


@dataclass(frozen=True)
class Statement:
    """`assign` is the assignment without its `!`, and stands at `assign_offset` in `text`."""

    text: str
    name: str
    left: Part
    assign: str
    assign_offset: int
    right: Part
    where: dict[str, Dimension | Part]

    @property
    def is_scatter(self) -> bool:
        return self.assign.endswith(".")

    def error(self, message: str) -> ProgramError:
        """An error that points at the assignment."""
        return error_at(self.text, self.assign_offset, message)


def axis_name(node: ast.expr) -> str | None:
    return node.id if isinstance(node, ast.Name) and node.id[0].isupper() else None


def operands(node: ast.expr) -> Sequence[ast.expr]:
    """What is evaluated before `node`. Constructs that the language lacks have none."""
    match node:
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return left, right
        case ast.UnaryOp(_, operand):
            return (operand,)
        case ast.List(items) | ast.Tuple(items) | ast.Subscript(ast.Name(), ast.Tuple(items)):
            return items
        case ast.Subscript(ast.Name(), subscript):
            return (subscript,)
        case ast.Call(function, args, keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            return [*receiver, *args, *(keyword.value for keyword in keywords)]
    return ()


def split_statements(text: str) -> list[Statement]:
    pieces = [piece.strip() for piece in re.sub(r"\\\r?\n|\s", " ", text).split(";")]
    if not any(pieces):
        raise ProgramError(f"there are no statements; {_FORM}")
    return [_statement(piece) for piece in pieces if piece]


def _statement(text: str) -> Statement:
    if stray := re.search(r"[^ -~]|#", text):
        raise error_at(text, stray.start(), f"the character {stray[0]!r} cannot appear in a statement")
    # Each replacement keeps its length, so that places in the code are places in the text.
    code = re.sub(r"(?<=\w)( *)\[( *)\]", r"\1(\2)", re.sub(r"[`']", '"', text))
    name = re.match(r"([a-z]\w*) *(?=\[)", text)
    if not name:
        raise error_at(text, 0, f"{_FORM}, and the name starts with a lower-case letter")
    left_end = _closing_bracket(text, name.end()) + 1
    assign = re.compile(r" *([^=]*=(?:\.|(?!=)))!?").match(code, left_end)
    if not assign:
        raise error_at(text, left_end, f"an assignment must follow; {_FORM}")
    if assign[1] == "=" and assign.start(1) == left_end:
        raise error_at(text, left_end, "a plain = needs a blank before it")
    end = code.rfind(" where ", assign.end())
    where, end = (_where(text, code, end + len(" where ")), end) if end >= 0 else ({}, len(text))
    left, right = _part(text, code, 0, left_end), _part(text, code, assign.end(), end)
    return Statement(text, name[1], left, assign[1], assign.start(1), right, where)


def _closing_bracket(text: str, opening: int) -> int:
    depth = 0
    for offset in range(opening, len(text)):
        depth += (text[offset] == "[") - (text[offset] == "]")
        if not depth:
            return offset
    raise error_at(text, opening, "syntax error: '[' was never closed")


def _part(text: str, code: str, start: int, end: int) -> Part:
    snippet = Snippet(text, start, code[start:end])
    match snippet.body:
        case [ast.Expr(root)]:
            for node in bottom_up(root, operands):
                if complaint := _complaint(node):
                    raise snippet.error(node, complaint)
            return Part(snippet, root)
    raise error_at(text, start, "syntax error: one expression must follow")


def _complaint(node: ast.expr) -> str | None:
    """What to write instead of Python that the language lacks."""
    match node:
        case ast.BoolOp() | ast.UnaryOp(ast.Not()):
            return "and, or and not are not available; write (a) & (b), (a) | (b) and ~(a)"
        case ast.IfExp():
            return "if and else are not available; write a.when(condition, b)"
        case ast.Compare(ops=[_, _, *_]):
            return "comparisons cannot be chained; put each in parentheses, as in (0 < N) & (N < 4)"
        case ast.Slice():
            return "slices are not available; give the axis an extent in a where clause"
    allowed = ast.Constant | ast.Name | ast.List | ast.Tuple | ast.Call
    return None if isinstance(node, allowed) or operands(node) else "this is not part of einstein_v2"


def _items(text: str) -> list[str]:
    """Cut at the commas that are outside brackets."""
    depths = itertools.accumulate((character == "(") - (character == ")") for character in text)
    cuts = [offset for offset, depth in enumerate(depths) if text[offset] == "," and depth <= 0]
    return [text[before + 1 : after] for before, after in itertools.pairwise([-1, *cuts, len(text)])]


def _where(text: str, code: str, start: int) -> dict[str, Dimension | Part]:
    """An extent is a dimension, or else an expression in sizes."""
    extents: dict[str, Dimension | Part] = {}
    for item in _items(text[start:]):
        found = re.fullmatch(r" *([A-Z]\w*) +in +(.*)", item)
        if not found:
            raise error_at(text, start + len(item) - len(item.lstrip()), "a where item has the form AXIS in 8")
        first, extent = start + found.start(2), None
        if ":" in found[2] or found[2].strip().isdigit():
            try:
                extent = dimension(found[2])
            except ProgramError as error:
                raise error_at(text, first, str(error)) from None
        if found[1] in extents and extents[found[1]] != extent:
            raise error_at(text, start + found.start(1), f"{found[1]} already has another extent")
        extents[found[1]] = extent or _part(text, code, first, start + len(item))
        start += len(item) + 1
    return extents
