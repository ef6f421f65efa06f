"""Winograd's minimal filtering for windows of constant weights, written as ordinary stages.

Along one axis, `m` outputs of a window of `r` take `m + r - 1` multiplies a channel instead of `m * r`, but the weights
grow by `(m + r - 1) / r` and must come from memory. A model of both picks `m`, or leaves the sum alone. Up to two axes
are transformed:

    spread[a, b, tile, c]  = B' x[tile, c] B
    product[a, b, tile, f] = sum over c of spread[a, b, tile, c] * (G w[c, f] G')[a, b]
    y[tile, f]             = A' product[tile, f] A
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ZERO, Axis, Index, as_index, ceil_div
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read
from einfuse._rewrite.exact_transforms import Exact, paired, unpaired
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._rewrite.toom_cook import MOST_POINTS, Position, matrices, transformed
from einfuse._target.cpu import Target
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Decide, Program, Reducer, Stage, indices_of, make_axes, tensor_of
from einfuse._tensor.patterns import estimate, has_conditions

_SHARE_OF_PEAK = 0.85
_CYCLES_TO_TRANSFORM_A_VECTOR = 14  # with its trip through the cache
_WORTHWHILE = 0.85
_TYPICAL_PIXELS = 4096


@dataclass(frozen=True)
class _Slide:
    """The image's subscript number `place` is `axis + tap * dilation`."""

    place: int
    axis: Axis
    tap: Axis
    dilation: int

    def points(self, size: int) -> int:
        return size + self.tap.extent.hi - 1

    def tiles(self, size: int) -> Index:
        """In each of the `dilation` interleaved phases."""
        return ceil_div(self.axis.extent, size * self.dilation)


@dataclass(frozen=True)
class _Window:
    """`sum(image * weights)`. `features` are the output axes of the weights, and `channels` the other terms' axes."""

    stage: Stage
    image: Read
    weights: Read
    slides: tuple[_Slide, ...]
    channels: tuple[Axis, ...]
    features: tuple[Axis, ...]
    batch: tuple[Axis, ...]

    @property
    def sizes(self) -> list[int]:
        """Of a tile; 1 is the plain sum."""
        sizes = [size for size in range(2, MOST_POINTS) if all(x.points(size) <= MOST_POINTS for x in self.slides)]
        return [1, *(size for size in sizes if not (x := self.exact(size)) or x.holds(self.weights, self.features))]

    def exact(self, size: int) -> Exact | None:
        return Exact(size, [slide.tap.extent.hi for slide in self.slides]) if self.stage.dtype.is_integer else None


def use_winograd(program: Program, target: Target, decide: Decide) -> Program:
    def choice(stage: Stage) -> tuple[_Window, int] | None:
        if (window := _match(stage)) is None:
            return None
        sizes = tuple(sorted(window.sizes, key=lambda size: _cycles(window, size, target)))
        size = decide("winograd", [stage], sizes[0], sizes)
        return (window, size) if size > 1 else None

    if not any(isinstance(tensor, Stage) and choice(tensor) for tensor in program.tensors):
        return program
    rewriter = Rewriter(program)

    def rule(_: Stage, stage: Stage) -> Form:
        chosen = choice(stage)
        return _expand(rewriter, *chosen) if chosen else rewriter.keep(stage)

    return rewriter.run(rule)


def _match(stage: Stage) -> _Window | None:
    if stage.dtype is not DType.FLOAT32:
        if (plain_stage := unpaired(stage)) is None:
            return None
        stage = plain_stage
    match stage.body:
        case Op(name="mul", args=(Read() as image, Read() as weights)) if stage.reducer is Reducer.SUM:
            if isinstance(image.source, Constant):
                image, weights = weights, image
        case _:
            return None
    if not isinstance(weights.source, Constant):
        return None
    features = tuple(axis for axis in stage.axes if axis in weights.vars)
    plain = not any(index.lookups for index in image.indices + weights.indices) and image.vars.isdisjoint(features)
    static = all(isinstance(var, Axis) and var.extent.value for var in weights.vars | {*stage.reduce_axes})
    slides = [
        _Slide(place, axis, tap, dilation)
        for place, index in enumerate(image.indices)
        for axis, tap in itertools.product(stage.axes, stage.reduce_axes)
        if (dilation := (index.stride(tap) or ZERO).value or 0) > 0 and index is axis.index + tap.index * dilation
        if all(sum(var in other.vars for other in image.indices) == 1 for var in (axis, tap))
        if 1 < tap.extent.hi < MOST_POINTS
    ][-2:]
    moving = {axis for slide in slides for axis in (slide.axis, slide.tap)}
    channels = tuple(axis for axis in stage.reduce_axes if axis not in moving)
    batch = tuple(axis for axis in stage.axes if axis not in moving and axis not in features)
    if slides and plain and static and channels and features:
        return _Window(stage, image, weights, tuple(slides), channels, features, batch)
    return None


def _cycles(window: _Window, size: int, target: Target) -> float:
    channels, features, batch = (
        prod(estimate(axis.extent, 1) for axis in axes) for axes in (window.channels, window.features, window.batch)
    )
    length = round(_TYPICAL_PIXELS ** (1 / len(window.slides)))
    tiles = batch * prod(estimate(slide.tiles(size), length) * slide.dilation for slide in window.slides)
    planes = prod(slide.points(size) for slide in window.slides)
    vectors = -(-features // target.lanes)
    words = channels * window.stage.dtype.bytes / 4
    multiplying = planes * tiles * words * vectors / target.fma_rate / _SHARE_OF_PEAK
    loading = planes * words * features * 4 / target.memory_rate
    overlapped = max(multiplying, loading) + 0.2 * min(multiplying, loading)
    if size == 1:
        return overlapped * _WORTHWHILE
    # The taps along an axis that is not transformed share what is spread.
    shared = prod(axis.extent.hi for axis in window.channels if _is_tap(axis, window))
    spread = -(-channels // shared // target.lanes)
    return overlapped + planes * tiles * (spread + vectors) * _CYCLES_TO_TRANSFORM_A_VECTOR


def _is_tap(axis: Axis, window: _Window) -> bool:
    return any(axis in index.vars and not index.vars.isdisjoint(window.batch) for index in window.image.indices)


def _expand(rewriter: Rewriter, window: _Window, size: int) -> Form:
    stage, slides, image = window.stage, window.slides, tensor_of(window.image)
    exact = window.exact(size)
    each = exact.matrices if exact else [matrices(size, slide.tap.extent.hi) for slide in slides]
    gather, scale, scatter = zip(*each, strict=True)
    points = make_axes((slide.points(size) for slide in slides), "a")
    tiles = make_axes((slide.tiles(size) for slide in slides), "t")
    phases = make_axes((slide.dilation for slide in slides), "p")
    inner = make_axes([size] * len(slides), "j")
    position = list(window.image.indices)
    # What is spread has the image's other axes. Along one that has taps too, it has each pixel once.
    joined = {
        Axis(f"o{place}", image.shape[place]): place
        for place, index in enumerate(position)
        if not index.vars.isdisjoint(window.batch) and not index.vars.isdisjoint(window.channels)
    }
    pixels = make_axes(((x.tiles(size) * size + x.tap.extent - 1) * x.dilation for x in slides), "x")
    for axis, place in (*joined.items(), *zip(pixels, (slide.place for slide in slides), strict=True)):
        position[place] = axis.index
    used = [axis for axis in (*window.batch, *window.channels) if any(axis in index.vars for index in position)]
    others = (*used, *joined)
    grid = [axis for pair in zip(tiles, phases, strict=True) for axis in pair]

    def define(name: str, axes: Sequence[Axis], body: Expr, over: Sequence[Axis] = ()) -> Form:
        made = Stage(f"{stage.name}_{name}", axes, body, over, Reducer.SUM, stage.origins)
        return Form(tuple(axes), rewriter.define(made))

    def pixel(offsets: Position) -> Expr:
        steps = zip(slides, tiles, phases, offsets, strict=True)
        return padded.at([*indices_of(others), *((t.index * size + n) * x.dilation + p.index for x, t, p, n in steps)])

    padded = define("padded", others + pixels, _padded(window, position))
    spread = define("spread", (*points, *others, *grid), transformed(scatter, points, pixel))

    kept = (*window.channels, *window.features)
    taps = evaluate(Stage("taps", (*(slide.tap for slide in slides), *kept), window.weights), {}, {})
    matrix = functools.reduce(np.kron, scale).astype(np.float32)
    planes = (matrix @ taps.reshape(matrix.shape[1], -1)).reshape([axis.extent.hi for axis in (*points, *kept)])
    point = [*indices_of((*points, *used)), *(window.image.indices[n] for n in joined.values()), *indices_of(grid)]
    name, over = f"{stage.name}_weights", list(window.channels)
    if exact:
        term, over[-1] = paired(name, spread.at(point), planes, points + kept, over[-1])
    else:
        term = build.apply("mul", spread.at(point), Constant(name, planes)[indices_of(points + kept)])
    rest = (*window.batch, *grid, *window.features)
    product = define("product", (*points, *rest), term, over)

    outputs = transformed(gather, inner, lambda at: product.at([*map(as_index, at), *indices_of(rest)]))
    digits = [axis for triple in zip(tiles, inner, phases, strict=True) for axis in triple]
    position = [
        digit
        for y, dilation in ((slide.axis.index, slide.dilation) for slide in slides)
        for digit in (y // (size * dilation), y // dilation % size, y % dilation)
    ]
    result = define("tiles", (*window.batch, *digits, *window.features), exact.divided(outputs) if exact else outputs)
    return Form(stage.axes, result.at([*indices_of(window.batch), *position, *indices_of(window.features)]))


def _padded(window: _Window, indices: Sequence[Index]) -> Expr:
    """The image, with zeros out to whole tiles. A stage that already pads it is absorbed."""
    source = tensor_of(window.image)
    value = source[indices]
    if isinstance(source, Stage) and source.reducer is None and has_conditions(source.body):
        value = Mapper(dict(zip(source.axes, indices, strict=True))).expr(source.body)
    inside = (build.less(indices[x.place], x.axis.extent + (x.tap.extent - 1) * x.dilation) for x in window.slides)
    return build.when(build.all_of(inside), value, 0)
