"""The probabilities of classes from those of pairs, by Wu, Lin and Weng's second method.

It stops as early as LIBSVM does, so the result depends on taking the very same steps.
"""

from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, lookup, select
from einfuse._expr.index import Index, as_index
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder
from einfuse._ops.control import loop
from einfuse._ops.generators import full
from einfuse._ops.scalars import add, div, mul, sub
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor

_MOST_SWEEPS, _TOLERANCE = 100, 0.005


def coupled(g: Builder, chances: Tensor, classes: int) -> Tensor:
    """`chances` is [row, pair]: that the first class beats the second, for the pairs (0, 1), (0, 2) and so on."""
    rows, numbers = chances.shape[0], np.zeros((classes, classes), np.int64)
    numbers[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    pairs = Constant("pairs", numbers + numbers.T)

    def beats(row: Index, a: Index, b: Index) -> Expr:
        chance = chances[row, lookup(pairs[a, b], chances.shape[1])]
        return select(build.equal(a, b), 0, select(build.less(a, b), chance, sub(1, chance)))

    def entry(i: Shape) -> Expr:
        return select(build.equal(i[1], i[2]), diagonal[i[:2]], apply("neg", mul(beats(*i), beats(i[0], i[2], i[1]))))

    shape = rows, as_index(classes)
    diagonal = g.reduce(
        "diagonal", shape, [classes], Reducer.SUM, lambda i, k: apply("pow", beats(i[0], k[0], i[1]), 2)
    )
    form = g.compute("form", [*shape, classes], entry)

    def residuals(p: Tensor) -> Tensor:
        image = g.reduce("image", shape, [classes], Reducer.SUM, lambda i, k: mul(form[(*i, *k)], p[i[0], k[0]]))
        value = g.reduce("value", [rows], [classes], Reducer.SUM, lambda i, k: mul(image[(*i, *k)], p[(*i, *k)]))
        return g.compute("residuals", shape, lambda i: sub(value[i[0]], image[i]))

    def sweep(_: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        errors = residuals(states[1])
        worst = g.reduce("error", [rows], [classes], Reducer.MAX, lambda i, k: apply("abs", errors[(*i, *k)]))
        is_open = g.compute("open", [rows], lambda i: apply("le", _TOLERANCE / classes, worst[i]))

        def update(trip: Tensor, old: Sequence[Tensor]) -> list[Tensor]:
            errors, which = residuals(old[0]), lookup(trip[()], as_index(classes))

            def updated(i: Shape) -> Expr:
                step = select(is_open[i[0]], div(errors[i[0], which], diagonal[i[0], which]), 0)
                return div(
                    add(old[0][i], select(apply("eq", trip[()], build.index_value(i[1])), step, 0)), add(step, 1)
                )

            return [g.compute("update", shape, updated)]

        goes_on = g.reduce("open", [], [rows], Reducer.ANY, lambda _, k: is_open[k])
        return [goes_on, *loop(g, as_index(classes), states[1:], update)]

    initial = [full(g, [], build.TRUE), full(g, shape, build.const(1 / classes, DType.FLOAT32))]
    return loop(g, as_index(_MOST_SWEEPS), initial, sweep, is_conditional=True)[1]
