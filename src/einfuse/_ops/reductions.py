"""Reductions over axes. Each keeps the reduced axes with extent 1, so its result broadcasts against its operand."""

import math
from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ONE, product
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import apply, cast, elementwise, widen
from einfuse._ops.builder import Builder, axes_of, axis_of, replaced
from einfuse._ops.scalars import add, div, mul, number, sign, sub
from einfuse._tensor.ir import Reducer, Shape, Tensor


def reduce(g: Builder, x: Tensor, axes: Sequence[int], reducer: Reducer) -> Tensor:
    axes = sorted(axes_of(axes, x.rank))
    if not axes:
        return x
    return g.reduce(
        reducer.name.lower(),
        [ONE if axis in axes else extent for axis, extent in enumerate(x.shape)],
        [x.shape[axis] for axis in axes],
        reducer,
        lambda i, k: x[[k[axes.index(axis)] if axis in axes else i[axis] for axis in range(x.rank)]],
    )


def total(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(g, x, axes, Reducer.SUM)


def mean(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """That of integers is truncated, and never wraps."""
    if x.dtype.is_integer and x.dtype.bits == 64:
        return _mean_of_longs(g, x, axes)
    sums = total(g, widen(g, x) if x.dtype.is_float else cast(g, x, DType.INT64), axes)
    count = number(product(x.shape[axis] for axis in axes), sums.dtype)
    return g.compute("mean", sums.shape, lambda i: build.cast(div(sums[i], count), x.dtype))


def _mean_of_longs(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """No type holds their sum, so quotients and remainders are added up apart."""
    count = number(product(x.shape[axis] for axis in axes), x.dtype)

    def summed(operator: str) -> Tensor:
        return total(g, elementwise(g, operator, lambda value: build.apply(operator, value, count), x), axes)

    def joined(quotients: Expr, remainders: Expr) -> Expr:
        whole, rest = add(quotients, div(remainders, count)), sign(build.apply("rem", remainders, count))
        if not x.dtype.is_signed:
            return whole
        return build.select(build.apply("lt", mul(sign(whole), rest), 0), add(whole, rest), whole)

    return elementwise(g, "mean", joined, summed("div"), summed("rem"))


def _real(g: Builder, x: Tensor) -> Tensor:
    """For a result that is far smaller than the sum that it comes from, which integers could not hold."""
    return widen(g, x) if x.dtype.is_float else cast(g, x, DType.FLOAT64)


def sum_of_squares(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(g, elementwise(g, "square", lambda value: mul(value, value), x), axes)


def l1_norm(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(g, apply(g, "abs", x), axes)


def l2_norm(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    squares = sum_of_squares(g, _real(g, x), axes)
    return elementwise(g, "norm", lambda value: build.cast(build.apply("sqrt", value), x.dtype), squares)


def log_sum(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    sums = total(g, _real(g, x), axes)
    return elementwise(g, "log", lambda value: build.cast(build.apply("log", value), x.dtype), sums)


def log_sum_exp(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    def finite_or_zero(value: Expr) -> Expr:
        return build.select(build.apply("lt", build.apply("abs", value), math.inf), value, 0)

    real = _real(g, x)
    shift = elementwise(g, "shift", finite_or_zero, reduce(g, real, axes, Reducer.MAX_ANY))
    terms = elementwise(g, "exp", lambda value, top: build.apply("exp", sub(value, top)), real, shift)
    return cast(g, elementwise(g, "log", add, log_sum(g, terms, axes), shift), x.dtype)


def arg_extreme(g: Builder, x: Tensor, axis: int, reducer: Reducer, last: bool) -> Tensor:
    """The first or last place of the greatest (`MAX`) or least (`MIN`) element. NaN beats every number."""
    axis = axis_of(axis, x.rank)
    n = x.shape[axis]
    best = reduce(g, x, [axis], reducer)
    g.require(n * best.size - best.size, "an axis of extent {} has no greatest or least element", n)

    def place(i: Shape, k: Shape) -> Expr:
        value = x[replaced(i, axis, k[0])]
        wins = build.apply("eq", value, best[i])
        if x.dtype.is_float:
            wins = build.apply("or", wins, build.apply("ne", value, value))
        return build.select(wins, build.index_value(k[0]), build.index_value(0 if last else n))

    return g.reduce("arg", best.shape, [n], Reducer.MAX if last else Reducer.MIN, place)
