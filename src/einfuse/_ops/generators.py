"""Tensors that are made from numbers and sizes alone."""

from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import Index, IndexLike, ceil_div, maximum
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder
from einfuse._ops.scalars import add, mul, number
from einfuse._tensor.ir import Constant, Tensor


def vector(g: Builder, entries: Sequence[Index]) -> Tensor:
    """Sizes as an int64 vector, on which ordinary operators then do the arithmetic of shapes."""
    entries = g.resolve(entries)
    if all(entry.value is not None for entry in entries):
        return Constant("shape", np.array([entry.value for entry in entries], np.int64))

    def body(place: Index) -> Expr:
        value = build.index_value(entries[-1])
        for before in reversed(range(len(entries) - 1)):
            value = build.select(build.less(place, before + 1), build.index_value(entries[before]), value)
        return value

    return g.compute("shape", [len(entries)], lambda i: body(i[0]))


def full(g: Builder, shape: Sequence[IndexLike], value: Expr) -> Tensor:
    for extent in shape:
        g.require(extent, "a tensor cannot have an extent of {}", extent)
    return g.compute("full", shape, lambda _: value)


def integer_range(g: Builder, start: Index, end: Index, step: int, dtype: DType) -> Tensor:
    """Python's `range`. Its elements are indices, so that a lookup by them is an affine read."""
    g.require(abs(step) - 1, "a range's step cannot be 0")
    count = maximum(ceil_div(end - start if step > 0 else start - end, abs(step)), 0)
    return g.compute("range", [count], lambda i: number(start + i[0] * step, dtype))


def float_range(g: Builder, start: Expr, step: Expr, count: IndexLike) -> Tensor:
    return g.compute("range", [count], lambda i: add(start, mul(number(i[0], start.dtype), step)))


def eye(g: Builder, rows: Index, columns: Index, diagonal: int, dtype: DType) -> Tensor:
    return g.compute("eye", [rows, columns], lambda i: build.cast(build.equal(i[1] - i[0], diagonal), dtype))
