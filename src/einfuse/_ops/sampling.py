"""Interpolation at coordinates that come from data. Tensors are [batch, channels, *spatial]."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import Index, IndexLike, as_index, maximum, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import cast, widen
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.convolution import add_bias, per_group
from einfuse._ops.resize import LINEAR, Filter
from einfuse._ops.scalars import add, clip, div, mul, number, relu, sub
from einfuse._ops.views import flat_index, reshape
from einfuse._ops.windows import Window, check_windows
from einfuse._tensor.ir import Reducer, Shape, Tensor

Outside = Literal["zeros", "border", "reflection"]
_MOST_POINTS = 1 << 12  # of a bin, along one axis


def _reflected(coordinate: Expr, extent: Index, about_centres: bool) -> Expr:
    """Mirrored at the centres of the outermost pixels, or else at their outer edges."""
    margin = 0 if about_centres else 0.5
    length = build.apply("max", number(extent - about_centres, coordinate.dtype), 1)
    distance = build.apply("abs", add(coordinate, margin))
    phase = sub(distance, mul(build.apply("floor", div(distance, mul(length, 2))), mul(length, 2)))
    return sub(sub(length, build.apply("abs", sub(length, phase))), margin)


def _pixel(x: Tensor, leading: Shape, places: Sequence[Expr], zeros_outside: bool) -> Expr:
    """The element at whole-numbered `places`; beyond the edge it is 0, or else the nearest one."""
    position, inside = [], []
    for place, extent in zip(places, x.shape[2:], strict=True):
        kept = clip(place, 0, number(extent - 1, place.dtype))
        inside.append(build.apply("eq", kept, place))
        # Clipped again as an integer, for the sake of NaN.
        position.append(build.lookup(clip(build.cast(kept, DType.INT64), 0, build.index_value(extent - 1)), extent))
    value = x[(*leading, *position)]
    return build.select(build.all_of(inside), value, 0) if zeros_outside else value


def _weighted_pixels(
    x: Tensor, leading: Shape, coordinates: Sequence[Expr], kernel: Filter, outside: Outside, aligned: bool = False
) -> list[Expr]:
    """The terms whose sum interpolates `x` at `coordinates`."""
    neighbours = []
    for coordinate, extent in zip(coordinates, x.shape[2:], strict=True):
        places = [add(build.apply("floor", coordinate), tap) for tap in range(1 - kernel.radius, 1 + kernel.radius)]
        weights = [build.cast(kernel.weight(build.apply("abs", sub(coordinate, place))), x.dtype) for place in places]
        if outside == "reflection":
            places = [_reflected(place, extent, aligned) for place in places]
        neighbours.append(list(zip(places, weights, strict=True)))
    return [
        mul(
            functools.reduce(mul, [weight for _, weight in corner]),
            _pixel(x, leading, [place for place, _ in corner], outside == "zeros"),
        )
        for corner in itertools.product(*neighbours)
    ]


def _check_not_empty(g: Builder, x: Tensor, samples: Index) -> None:
    for extent in x.shape[2:]:
        g.require(extent - minimum(samples, 1), "cannot sample an axis of extent {}", extent)


def grid_sample(g: Builder, x: Tensor, grid: Tensor, kernel: Filter | None, outside: Outside, aligned: bool) -> Tensor:
    """`grid` holds coordinates in [-1, 1], last axis first. Without a `kernel`, the nearest pixel is taken."""
    check_rank(x, 3)
    check_rank(grid, x.rank, x.rank)
    batch = g.equate(x.shape[0], grid.shape[0], "the input has a batch of {}, but the grid one of {}")
    g.equate(grid.shape[-1], x.rank - 2, "the grid has {} coordinates for {} axes")
    _check_not_empty(g, x, grid.size)
    grid = widen(g, grid)
    wide = x if kernel is None else widen(g, x) if x.dtype.is_float else cast(g, x, DType.FLOAT64)

    def body(i: Shape) -> Expr:
        coordinates = []
        for axis, extent in enumerate(x.shape[2:]):
            shifted = add(grid[(i[0], *i[2:], x.rank - 3 - axis)], 1)
            coordinate = div(sub(mul(shifted, number(extent - aligned, grid.dtype)), 1 - aligned), 2)
            is_mirrored = kernel is None and outside == "reflection"
            coordinates.append(_reflected(coordinate, extent, aligned) if is_mirrored else coordinate)
        if kernel is None:
            return _pixel(x, i[:2], [build.apply("round", place) for place in coordinates], outside == "zeros")
        return functools.reduce(add, _weighted_pixels(wide, i[:2], coordinates, kernel, outside, aligned))

    return cast(g, g.compute("sample", (batch, x.shape[1], *grid.shape[1:-1]), body), x.dtype)


def roi_align(
    g: Builder,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    bins: Sequence[IndexLike],
    samples: int,
    scale: float,
    half_pixel: bool,
    reducer: Reducer,
) -> Tensor:
    """Pool `samples` squared points in each bin of each box (x1, y1, x2, y2): their mean (`SUM`) or `MAX`.

    If `samples` is not positive, a bin has a point for each pixel that it spans, rounded up along each axis.
    """
    check_rank(x, 4, 4)
    check_rank(images, 1, 1)
    count, _ = g.equate_shapes(boxes.shape, [images.shape[0], 4], "the boxes and four corners for each batch index")
    _check_not_empty(g, x, count)
    wide, boxes = widen(g, x), widen(g, boxes)

    def span(box: Index, axis: int) -> tuple[Expr, Expr]:
        """Where the first bin starts, and the length of each."""
        start, end = (sub(mul(boxes[box, corner - axis], scale), half_pixel / 2) for corner in (1, 3))
        length = sub(end, start) if half_pixel else build.apply("max", sub(end, start), 1)
        return start, div(length, number(bins[axis], wide.dtype))

    def points(box: Index, axis: int) -> Expr:
        return build.const(samples, wide.dtype) if samples > 0 else relu(build.apply("ceil", span(box, axis)[1]))

    def most_points(axis: int) -> Index:
        if samples > 0:
            return as_index(samples)
        most = g.reduce("points", [], [count], Reducer.MAX, lambda _, k: points(k[0], axis))[()]
        g.insist(build.apply("le", most, _MOST_POINTS), f"a box is NaN, or has bins of over {_MOST_POINTS} pixels")
        return maximum(g.measure(relu(most)), 1)

    def sample(i: Shape, k: Shape) -> Expr:
        coordinates, inside, exists = [], [], []
        for axis, extent in enumerate(x.shape[2:]):
            (start, length), point = span(i[0], axis), number(k[axis], wide.dtype)
            offset = div(mul(add(point, 0.5), length), build.apply("max", points(i[0], axis), 1))
            coordinate = add(add(start, mul(number(i[2 + axis], wide.dtype), length)), offset)
            inside.append(build.apply("eq", clip(coordinate, -1, number(extent, wide.dtype)), coordinate))
            exists.append(build.TRUE if samples > 0 else build.apply("lt", point, points(i[0], axis)))
            coordinates.append(clip(coordinate, 0, number(extent - 1, wide.dtype)))
        terms = _weighted_pixels(wide, (build.lookup(images[i[0]], x.shape[0]), i[1]), coordinates, LINEAR, "border")
        value = build.select(build.all_of(inside), functools.reduce(reducer.combine, terms), 0)
        return build.select(build.all_of(exists), value, reducer.identity(value.dtype))

    def pooled(i: Shape) -> Expr:
        total = mul(points(i[0], 0), points(i[0], 1))
        value = div(y[i], total) if reducer is Reducer.SUM else y[i]
        return build.cast(build.select(build.apply("lt", 0, total), value, 0), x.dtype)

    y = g.reduce("roi_align", (count, x.shape[1], *bins), [most_points(0), most_points(1)], reducer, sample)
    return g.compute("mean", y.shape, pooled)


def deformable_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    windows: Sequence[Window],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """A convolution each of whose taps is moved by `offsets`, and scaled by `mask`, at each place."""
    check_rank(w, x.rank, x.rank)
    check_windows(g, x, windows)
    rank, batch = len(windows), x.shape[0]
    sizes = g.equate_shapes(w.shape[2:], [window.size for window in windows], "the filters and the window")
    counts = list(map(Window.count, windows, x.shape[2:]))
    filters, channels, shared = per_group(g, w.shape[0], groups), w.shape[1], per_group(g, x.shape[1], offset_groups)
    g.equate(x.shape[1], channels * groups, "the input has {} channels, but the filters take {}")
    points = product(sizes) * offset_groups
    g.equate_shapes(offsets.shape, [batch, points * rank, *counts], "the offsets and the windows")
    if mask is not None:
        g.equate_shapes(mask.shape, [batch, points, *counts], "the mask and the windows")
    _check_not_empty(g, x, offsets.size)
    wide, offsets = widen(g, x), widen(g, offsets)

    def column(i: Shape) -> Expr:
        taps, places = i[2 : 2 + rank], i[2 + rank :]
        point = i[1] // shared * product(sizes) + flat_index(taps, sizes)
        coordinates = [
            add(number(window.tap(place, tap) - window.before, wide.dtype), offsets[(i[0], point * rank + a, *places)])
            for a, (window, place, tap) in enumerate(zip(windows, places, taps, strict=True))
        ]
        value = build.cast(functools.reduce(add, _weighted_pixels(wide, i[:2], coordinates, LINEAR, "zeros")), x.dtype)
        return value if mask is None else mul(value, mask[(i[0], point, *places)])

    def term(i: Shape, k: Shape) -> Expr:
        return mul(columns[(i[0], i[1] * channels + k[0], *k[1:], *i[3:])], w[(i[1] * filters + i[2], *k)])

    columns = g.compute("columns", (*x.shape[:2], *sizes, *counts), column)
    y = g.reduce("conv", (batch, groups, filters, *counts), (channels, *sizes), Reducer.SUM, term)
    return add_bias(g, reshape(g, y, (batch, w.shape[0], *counts)), bias)
