"""Turns one statement into a stage or a scatter whose reads are all in range."""

import re
from collections.abc import Mapping, Sequence

from einfuse._base.dtypes import DType
from einfuse._base.origins import Origin
from einfuse._expr import build
from einfuse._expr.guard import Guard
from einfuse._expr.index import ONE, ZERO, Index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr
from einfuse._frontends.einstein.declarations import Sizes
from einfuse._frontends.einstein.expressions import Evaluator
from einfuse._frontends.einstein.extents import infer_extents
from einfuse._frontends.einstein.syntax import Statement, axis_name, operands
from einfuse._frontends.einstein.values import Value, literal
from einfuse._tensor.bounds import OutOfRangeError, check_reads
from einfuse._tensor.ir import Reducer, Scatter, Stage, Tensor, indices_of, make_axes
from einfuse._tensor.limits import check_limits

_REDUCTIONS = {
    "=": None, "+=": Reducer.SUM, "*=": Reducer.PRODUCT, ">=": Reducer.MAX, "<=": Reducer.MIN,
    "&=": Reducer.ALL, "|=": Reducer.ANY,
}  # fmt: skip
_SCATTERS = {"=.": None, "+=.": Reducer.SUM, ">=.": Reducer.MAX, "<=.": Reducer.MIN}
_FOLD = re.compile(r"f?(max|min)(?:\( *(-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?) *\))?=")


def define(
    statement: Statement,
    tensors: Mapping[str, Tensor],
    sizes: Sizes,
    floats: Mapping[str, Expr] | None = None,
    place: str = "",
) -> tuple[Tensor, list[Guard]]:
    """The tensor that the statement defines, and the guards that it needs.

    The float64 `floats` act as literals. `place` follows the tensor's name where that is reported.
    """
    origin = Origin(statement.name + place, statement.name, statement.text)
    reducer, start = _reducer(statement)
    extents, extent_guards = infer_extents(statement, tensors, sizes)
    outer = list(extents) if statement.is_scatter else _left_axes(statement)
    inner = [name for name in extents if name not in outer]
    own_axes = make_axes([extents[name] for name in outer])
    reduce_axes = make_axes([extents[name] for name in inner], "k")
    axes = dict(zip(outer + inner, own_axes + reduce_axes, strict=True))
    evaluator = Evaluator(tensors, axes, sizes, floats or {})
    names = {axis: name for name, axis in axes.items()}

    def checked(tensor: Tensor) -> tuple[Tensor, list[Guard]]:
        with statement.left.snippet.blaming(statement.left.root):
            check_limits(tensor)
        try:
            safe, guards = check_reads(tensor, names)
        except OutOfRangeError as error:
            part, node = evaluator.places.get(error.read, (statement.right, statement.right.root))
            raise part.snippet.error(node, str(error)) from None
        return safe, extent_guards + guards

    if statement.is_scatter:
        base, target = tensors[statement.name], evaluator.evaluate(statement.left).expr
        stored = evaluator.evaluate(statement.right).to(base.dtype)
        return checked(Scatter(origin, base, own_axes, target.indices, stored, reducer))

    value = evaluator.evaluate(statement.right)
    own_axes = own_axes or make_axes([1])
    if reducer is None or not reduce_axes:
        _refuse_left_over(statement, {name: extents[name] for name in inner})
        stage, guards = checked(Stage(statement.name, own_axes, value.to(value.dtype), reduce_axes, origins=[origin]))
        assert isinstance(stage, Stage)
        return Stage(
            statement.name, own_axes, Mapper(dict.fromkeys(reduce_axes, ZERO)).expr(stage.body), origins=[origin]
        ), guards
    total, guards = checked(Stage(statement.name, own_axes, _term(value, reducer), reduce_axes, reducer, [origin]))
    if start is None and total.dtype is value.dtype:
        return total, guards

    def finish(position: Sequence[Index]) -> Expr:
        result = build.cast(total[position], value.dtype)
        return result if start is None else reducer.combine(result, literal(start).to(value.dtype))

    return Stage(statement.name, own_axes, finish(indices_of(own_axes)), origins=[origin]), guards


def _reducer(statement: Statement) -> tuple[Reducer | None, float | None]:
    """How terms are combined, and the start value of a fold with a named function."""
    known = _SCATTERS if statement.is_scatter else _REDUCTIONS
    if statement.assign in known:
        return known[statement.assign], None
    if fold := _FOLD.fullmatch(statement.assign):
        return Reducer(fold[1]), float(fold[2] or 0)
    if statement.is_scatter:
        raise statement.error(f"unknown scatter; use one of {'  '.join(_SCATTERS)}")
    raise statement.error("unknown reduction or malformed assignment; use one of =  +=!  *=!  >=!  <=!  &=!  |=!")


def _left_axes(statement: Statement) -> list[str]:
    names: list[str] = []
    for subscript in operands(statement.left.root):
        name = axis_name(subscript)
        if name is None:
            raise statement.left.snippet.error(subscript, "only axes can stand on the left; a scatter is written =.")
        if name in names:
            raise statement.left.snippet.error(subscript, f"the axis {name} appears twice on the left")
        names.append(name)
    return names


def _refuse_left_over(statement: Statement, extents: Mapping[str, Index]) -> None:
    for name, extent in extents.items():
        if extent is not ONE:
            raise statement.error(f"the axis {name} is not on the left; add it there, or reduce over it as with +=!")


def _term(value: Value, reducer: Reducer) -> Expr:
    """All and any are bitwise, so they take 0 and 1, and floats as bool."""
    if reducer not in (Reducer.ALL, Reducer.ANY):
        return value.to(value.dtype)
    return build.cast(value.truth(), DType.BOOL if value.dtype.is_float else value.dtype)
