"""Winograd's minimal filtering for 3x3 windows of constant weights, written as ordinary stages.

An `m` x `m` tile of outputs takes `(m + 2)**2` multiplies a channel instead of `9 * m**2`, but its weights grow by the
same `(m + 2)**2 / 9` and must come from memory. A model of both picks `m`, or leaves the sum alone.

    spread[a, b, tile, c]  = B' x[tile, c] B
    product[a, b, tile, f] = sum over c of spread[a, b, tile, c] * (G w[c, f] G')[a, b]
    y[tile, f]             = A' product[tile, f] A
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import ONE, Axis, Index, ceil_div
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._target.cpu import Target
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Decide, Program, Reducer, Stage, indices_of, tensor_of
from einfuse._tensor.patterns import estimate, has_conditions

_TAPS = 3
_POINTS = (0, 1, -1, 2, -2)  # larger tiles would need points that lose too much precision
_SHARE_OF_PEAK = 0.85
_CYCLES_TO_TRANSFORM_A_VECTOR = 14  # with its trip through the cache
_WORTHWHILE = 0.85


@dataclass(frozen=True)
class _Window:
    """`sum(image[..., y + ky, x + kx] * weights)`. `features` are the output axes of the weights."""

    stage: Stage
    image: Read
    weights: Read
    slides: tuple[tuple[Axis, Axis], ...]  # for each of the two, the output axis and its tap
    channels: tuple[Axis, ...]
    features: tuple[Axis, ...]
    batch: tuple[Axis, ...]


def use_winograd(program: Program, target: Target, decide: Decide) -> Program:
    def choice(stage: Stage) -> tuple[_Window, int] | None:
        if (window := _match(stage)) is None:
            return None
        sizes = tuple(sorted((1, 2, 3, 4), key=lambda size: _cycles(window, size, target)))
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
    match stage.body:
        case Op(name="mul", args=(Read() as image, Read() as weights)) if stage.reducer is Reducer.SUM:
            if isinstance(image.source, Constant):
                image, weights = weights, image
        case _:
            return None
    if stage.dtype is not DType.FLOAT32 or not isinstance(weights.source, Constant):
        return None
    pairs = [(axis, tap) for axis in stage.axes for tap in stage.reduce_axes if tap.extent.value == _TAPS]
    slides = tuple((axis, tap) for axis, tap in pairs if axis.index + tap.index in image.indices)
    moving = {axis for pair in slides for axis in pair}
    channels = tuple(axis for axis in stage.reduce_axes if axis not in moving)
    features = tuple(axis for axis in stage.axes if axis in weights.vars)
    batch = tuple(axis for axis in stage.axes if axis not in moving and axis not in features)
    separate = all(sum(axis in index.vars for index in image.indices) == 1 for axis in moving)
    plain = not any(index.lookups for index in image.indices + weights.indices) and image.vars.isdisjoint(features)
    static = all(isinstance(var, Axis) and var.extent.value for var in weights.vars | {*channels})
    if len(moving) == 2 * len(slides) == 4 and separate and plain and static and channels and features:
        return _Window(stage, image, weights, slides, channels, features, batch)
    return None


def _cycles(window: _Window, size: int, target: Target) -> float:
    """For tiles of `size`; 1 is the plain sum."""
    channels, features, batch = (
        prod(estimate(axis.extent, 1) for axis in axes) for axes in (window.channels, window.features, window.batch)
    )
    tiles = batch * prod(estimate(ceil_div(axis.extent, size)) for axis, _ in window.slides)
    planes = (size + _TAPS - 1) ** 2
    vectors = -(-features // target.lanes)
    multiplying = planes * tiles * channels * vectors / target.fma_rate / _SHARE_OF_PEAK
    loading = planes * channels * features * 4 / target.memory_rate
    overlapped = max(multiplying, loading) + 0.2 * min(multiplying, loading)
    if size == 1:
        return overlapped * _WORTHWHILE
    return overlapped + planes * tiles * (-(-channels // target.lanes) + vectors) * _CYCLES_TO_TRANSFORM_A_VECTOR


def matrices(size: int) -> tuple[Array, Array, Array]:
    """`A'`, `G` and `B'` of Toom-Cook convolution at `_POINTS` and infinity."""
    points = np.array(_POINTS[: size + 1], np.float64)
    others = [polyfromroots(np.delete(points, place)) for place in range(size + 1)]
    outputs = np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]).T
    scales = np.array([[polyval(point, other)] for point, other in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, _TAPS, increasing=True) / scales, np.eye(_TAPS)[-1]])
    return outputs, weights, np.vstack([*(np.append(other, 0) for other in others), polyfromroots(points)])


def _expand(rewriter: Rewriter, window: _Window, size: int) -> Form:
    stage, (gather, scale, scatter) = window.stage, matrices(size)
    (y, ky), (x, kx) = window.slides
    a, b = (Axis(name, ONE * (size + _TAPS - 1)) for name in "ab")
    i, j = (Axis(name, ONE * size) for name in "ij")
    ty, tx = Axis("ty", ceil_div(y.extent, size)), Axis("tx", ceil_div(x.extent, size))
    tile = (*window.batch, ty, tx)

    def define(name: str, axes: Sequence[Axis], body: Expr, over: Sequence[Axis] = ()) -> Form:
        made = Stage(f"{stage.name}_{name}", axes, body, over, Reducer.SUM, stage.origins)
        return Form(tuple(axes), rewriter.define(made))

    py, px = Axis("py", ty.extent * size + _TAPS - 1), Axis("px", tx.extent * size + _TAPS - 1)
    padded = define("padded", (*window.batch, *window.channels, py, px), _padded(window, py, px))
    outer = indices_of((*window.batch, *window.channels))
    spread = define(
        "spread",
        (a, b, *window.batch, *window.channels, ty, tx),
        _transform(scatter, a, b, lambda r, c: padded.at([*outer, ty.index * size + r, tx.index * size + c])),
    )
    kept = (*window.channels, *window.features)
    taps = evaluate(Stage("taps", (ky, kx, *kept), window.weights), {}, {})
    planes = np.kron(scale, scale).astype(np.float32) @ taps.reshape(_TAPS**2, -1)
    weights = Constant(f"{stage.name}_weights", planes.reshape(len(scale), len(scale), *taps.shape[2:]))
    term = build.apply("mul", spread.value, weights[indices_of((a, b, *kept))])
    product = define("product", (a, b, *tile, *window.features), term, window.channels)
    inner = indices_of((*tile, *window.features))
    tiles = define(
        "tiles",
        (*window.batch, ty, i, tx, j, *window.features),
        _transform(gather, i, j, lambda r, c: product.at([ONE * r, ONE * c, *inner])),
    )
    position = [y.index // size, y.index % size, x.index // size, x.index % size]
    return Form(stage.axes, tiles.at([*indices_of(window.batch), *position, *indices_of(window.features)]))


def _padded(window: _Window, py: Axis, px: Axis) -> Expr:
    """The image, with zeros out to whole tiles. A stage that already pads it is absorbed."""
    joint = {axis.index + tap.index: own.index for (axis, tap), own in zip(window.slides, (py, px), strict=True)}
    indices, source = [joint.get(index, index) for index in window.image.indices], tensor_of(window.image)
    value = source[indices]
    if isinstance(source, Stage) and source.reducer is None and has_conditions(source.body):
        value = Mapper(dict(zip(source.axes, indices, strict=True))).expr(source.body)
    limits = [axis.extent + _TAPS - 1 for axis, _ in window.slides]
    return build.when(build.all_of(map(build.less, (py.index, px.index), limits)), value, 0)


def _transform(matrix: Array, row: Axis, column: Axis, element: Callable[[int, int], Expr]) -> Expr:
    """Element `[row, column]` of `matrix @ element @ matrix.T`. Unrolling both axes shares the partial sums."""
    count = matrix.shape[1]
    half = [[_combination(line, [element(r, c) for r in range(count)]) for c in range(count)] for line in matrix]
    return _switch(row.index, [_switch(column.index, [_combination(line, sums) for line in matrix]) for sums in half])


def _combination(coefficients: Array, terms: Sequence[Expr]) -> Expr:
    weighted = sorted(
        ((float(c), term) for c, term in zip(coefficients, terms, strict=True) if c), key=lambda x: x[0] != 1
    )
    total = build.apply("mul", weighted[0][1], weighted[0][0])
    for coefficient, term in weighted[1:]:
        subtracts = coefficient == -1
        total = build.apply(
            "sub" if subtracts else "add", total, term if subtracts else build.apply("mul", term, coefficient)
        )
    return total


def _switch(index: Index, choices: Sequence[Expr]) -> Expr:
    chosen = choices[-1]
    for place in reversed(range(len(choices) - 1)):
        chosen = build.select(build.less(index, place + 1), choices[place], chosen)
    return chosen
