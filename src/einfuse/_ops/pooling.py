"""Pools: reductions over windows of a padded stage."""

import functools
from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ZERO, Index, ceil_div, maximum, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import cast, elementwise, widen
from einfuse._ops.builder import Builder, replaced
from einfuse._ops.scalars import div, mul, number, reciprocal
from einfuse._ops.views import flat_index
from einfuse._ops.windows import Window, slide, taps
from einfuse._tensor.ir import Reducer, Shape, Tensor

_MOST_OVERLAPS = 25  # windows that hold one element; with more, the axes are pooled one after another


def pool(g: Builder, x: Tensor, windows: Sequence[Window], reducer: Reducer) -> Tensor:
    padded, counts = slide(g, x, windows, reducer.identity(x.dtype))
    sizes = [window.size for window in windows]
    if len(windows) < 2 or product(window.size // window.stride for window in windows).lo <= _MOST_OVERLAPS:
        shape = x.shape[:2] + counts
        return g.reduce("pool", shape, sizes, reducer, lambda i, k: padded[i[:2] + taps(windows, i[2:], k)])

    def along(y: Tensor, axis: int) -> Tensor:
        def term(i: Shape, k: Shape) -> Expr:
            return y[replaced(i, axis, windows[axis - 2].tap(i[axis], k[0]))]

        return g.reduce("pool", replaced(y.shape, axis, counts[axis - 2]), [sizes[axis - 2]], reducer, term)

    return functools.reduce(along, range(2, x.rank), padded)


def max_pool(g: Builder, x: Tensor, windows: Sequence[Window]) -> Tensor:
    return pool(g, x, windows, Reducer.MAX)


def max_pool_places(g: Builder, x: Tensor, pooled: Tensor, windows: Sequence[Window], column_major: bool) -> Tensor:
    """Where in the flattened `x` each maximum was first found. `column_major` reverses the spatial axes."""
    nowhere = build.const(DType.INT64.highest, DType.INT64)
    shape = g.resolve(x.shape)

    def place(i: Shape, k: Shape) -> Expr:
        spatial = tuple(tap - window.before for tap, window in zip(taps(windows, i[2:], k), windows, strict=True))
        value = x[i[:2] + spatial]
        wins = build.apply("or", build.apply("eq", value, pooled[i]), build.apply("ne", value, value))
        found = build.select(wins, build.index_value(flat_index(spatial, shape[2:])), nowhere)
        return build.when(build.all_of(map(build.within, spatial, shape[2:])), found, nowhere)

    first = g.reduce("first", pooled.shape, [window.size for window in windows], Reducer.MIN, place)

    def in_whole(i: Shape) -> Expr:
        inner = first[i]
        if column_major:
            rest, inner = inner, build.const(0, DType.INT64)
            for extent in map(build.index_value, reversed(shape[2:])):
                inner = build.apply("add", mul(inner, extent), build.apply("rem", rest, extent))
                rest = build.apply("div", rest, extent)
        return build.apply("add", inner, build.index_value(flat_index(i[:2], shape[:2]) * product(shape[2:])))

    return g.compute("places", pooled.shape, in_whole)


def _taps_inside(window: Window, place: Index, extent: Index, with_padding: bool) -> Index:
    """How many elements of one window count towards its average."""
    if not window.ceil and (with_padding or window.before is window.after is ZERO):
        return window.size
    low, high = (
        (ZERO, window.before + extent + window.after) if with_padding else (window.before, window.before + extent)
    )
    start = place * window.stride
    return minimum(ceil_div(high - start, window.dilation), window.size) - maximum(
        ceil_div(low - start, window.dilation), 0
    )


def average_pool(g: Builder, x: Tensor, windows: Sequence[Window], with_padding: bool) -> Tensor:
    """`with_padding` counts the padding in the divisor; what overhangs it never counts."""
    sums = pool(g, widen(g, x), windows, Reducer.SUM)

    def count(places: Shape) -> Expr:
        axes = zip(windows, places, g.resolve(x.shape[2:]), strict=True)
        inside = product(_taps_inside(window, place, extent, with_padding) for window, place, extent in axes)
        return number(inside, sums.dtype)

    if x.dtype.is_integer:
        return g.compute("average", sums.shape, lambda i: div(sums[i], count(i[2:])))
    shares = g.compute("share", sums.shape[2:], lambda places: reciprocal(count(places)))
    return cast(g, g.compute("average", sums.shape, lambda i: mul(sums[i], shares[i[2:]])), x.dtype)


def lp_pool(g: Builder, x: Tensor, windows: Sequence[Window], p: int) -> Tensor:
    g.require(p - 1, "the norm's order must be positive, not {}", p)
    powers = elementwise(g, "power", lambda value: build.apply("pow", build.apply("abs", value), p), widen(g, x))
    sums = pool(g, powers, windows, Reducer.SUM)
    return cast(g, elementwise(g, "root", lambda value: build.apply("pow", value, 1 / p), sums), x.dtype)
