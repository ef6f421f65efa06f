"""Branches and loops, whichever way the graph spells them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import LARGEST_SIZE, as_index
from einfuse._expr.scalar import Expr
from einfuse._frontends.tensorflow.node import TensorList, Value
from einfuse._ops import control
from einfuse._ops.broadcast import cast
from einfuse._ops.builder import Builder
from einfuse._ops.values import DependsOnData, Values
from einfuse._tensor.ir import Input, Tensor, ancestors

Function = Callable[[Sequence[Value]], Sequence[Value]]


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise UnsupportedError("a list cannot be the result of a branch that is chosen during the run")
    return [value for value in values if isinstance(value, Tensor)]


def _predicate(g: Builder, value: Value) -> Tensor:
    if not isinstance(value, Tensor) or value.rank:
        raise UnsupportedError("a condition must be a scalar")
    return cast(g, value, DType.BOOL)


def _truth(g: Builder, values: Values, predicate: Value) -> Expr:
    return values.expressions(_predicate(g, predicate))[0]


def choose(
    g: Builder, values: Values, inputs: Sequence[Tensor], predicate: Value, side: Callable[[int], Sequence[Value]]
) -> Sequence[Value]:
    """A flag that is fed, like `is_training`, is compiled for, since its other side is seldom meant for inference."""
    fed = [x for x in ancestors([_predicate(g, predicate)]) if isinstance(x, Input)]
    if fed and all(x.dtype is DType.BOOL and not x.rank and x in inputs for x in fed):
        raise DependsOnData([x.name for x in fed])
    condition = values.count(_truth(g, values, predicate))
    if condition.value is not None:
        return side(condition.value)
    return control.branch(g, condition, lambda: _tensors(side(1)), lambda: _tensors(side(0)))


class _Changes(Exception):
    """These variables of a loop are not passed on as they are."""


def repeat(g: Builder, values: Values, initial: Sequence[Value], test: Function, body: Function) -> Sequence[Value]:
    """Only the variables that the body changes become states, so that weights stay constants."""
    first, changing = _predicate(g, test(initial)[0]), set[int]()
    while _truth(g, values, first) is not build.FALSE:
        try:
            return _loop(g, first, initial, sorted(changing), test, body)
        except _Changes as found:
            changing.update(found.args)
    return initial


def _loop(
    g: Builder, first: Tensor, initial: Sequence[Value], changing: Sequence[int], test: Function, body: Function
) -> list[Value]:
    """What the body writes to a list is stacked, and written after the loop."""
    tensors = {place: x for place in changing if isinstance(x := initial[place], Tensor)}
    lists = {place: x for place in changing if isinstance(x := initial[place], TensorList)}
    written: dict[int, TensorList] = {}

    def step(_: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        given: dict[int, Value] = dict(zip(tensors, states[1:], strict=True))
        given |= {place: replace(x, writes=(), is_changing=True) for place, x in lists.items()}
        before = [given.get(place, x) for place, x in enumerate(initial)]
        after = body(before)
        if found := [p for p, (a, b) in enumerate(zip(before, after, strict=True)) if a is not b and p not in given]:
            raise _Changes(*found)
        slices: list[Tensor] = []
        for place in lists:
            if (
                not isinstance(new := after[place], TensorList)
                or new.rows is not lists[place].rows
                or not new.is_changing
            ):
                raise UnsupportedError("a loop replaces one list with another")
            written[place] = new
            slices += [tensor for write in new.writes for tensor in write]
        return [_predicate(g, test(after)[0]), *_tensors([after[place] for place in tensors]), *slices]

    outcomes = iter(control.loop(g, as_index(LARGEST_SIZE), [first, *tensors.values()], step, is_conditional=True)[1:])
    last: dict[int, Value] = {place: next(outcomes) for place in tensors}
    for place, x in lists.items():
        writes = [(next(outcomes), next(outcomes)) for _ in written[place].writes]
        last[place] = replace(x, writes=(*x.writes, *writes), grows=written[place].grows)
    return [last.get(place, x) for place, x in enumerate(initial)]
