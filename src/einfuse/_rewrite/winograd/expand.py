"""The stages of Winograd's algorithm.

spread[a, b, tile, c]  = B' x[tile, c] B
product[a, b, tile, f] = sum over c of spread[a, b, tile, c] * (G w[c, f] G')[a, b]
y[tile, f]             = A' product[tile, f] A
"""

import functools
from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import Axis, as_index
from einfuse._expr.scalar import Expr
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._rewrite.winograd.convolution import Convolution, Tiling
from einfuse._rewrite.winograd.isolation import isolated
from einfuse._rewrite.winograd.toom_cook import matrices, transformed
from einfuse._tensor.ir import Constant, Reducer, Stage, indices_of, tensor_of
from einfuse._tensor.provenance import derived


def _planes(convolution: Convolution, points: tuple[Axis, ...], matrix: Array) -> Expr:
    """The transformed weights. NumPy computes them; the stage says how, for a module with several targets."""
    rest, dtype = convolution.channels + convolution.features, convolution.image.dtype
    planes = (matrix @ convolution.weights.reshape(matrix.shape[1], -1)).astype(dtype.numpy, copy=False)
    shares = Constant("shares", matrix.reshape([axis.extent.hi for axis in points + convolution.taps]))
    terms = (
        build.apply(
            "mul",
            shares[[*indices_of(points), *tap]],
            build.cast(convolution.constant[[*tap, *indices_of(rest)]], DType.FLOAT32),
        )
        for tap in np.ndindex(*(axis.extent.hi for axis in convolution.taps))
    )
    total = functools.reduce(functools.partial(build.apply, "add"), terms)
    stage = Stage(f"{convolution.stage.name}_weights", points + rest, build.cast(total, dtype))
    return derived(Constant(stage.name, planes.reshape([x.hi for x in stage.shape])), stage)[indices_of(points + rest)]


def expand(rewriter: Rewriter, convolution: Convolution, size: int, by_tile: bool) -> Form:
    """Stored `by_tile`, and not by plane, the three stages can fuse and pass a few tiles at a time through cache."""
    stage, image, batch, features = convolution.stage, convolution.image, convolution.batch, convolution.features
    tiling, exact = Tiling(convolution.slides, size), convolution.exact(size)
    each = exact.matrices if exact else [matrices(size, tap.extent.hi) for tap in convolution.taps]
    gather, scale, scatter = zip(*each, strict=True)
    points, grid, channels = tiling.points, tiling.grid, convolution.channels

    def define(
        name: str, axes: Sequence[Axis], body: Expr, over: Sequence[Axis] = (), how: Reducer = Reducer.SUM
    ) -> Form:
        return Form(tuple(axes), rewriter.define(Stage(f"{stage.name}_{name}", axes, body, over, how, stage.origins)))

    # What is spread has the image's other axes. Along one that has taps too, it has each pixel once.
    joined = {
        place: Axis(f"o{place}", tensor_of(image).shape[place])
        for place, index in enumerate(image.indices)
        if not index.vars.isdisjoint(convolution.other_taps)
    }
    position = [joined[place].index if place in joined else index for place, index in enumerate(image.indices)]
    used = [axis for axis in (*batch, *channels) if any(axis in index.vars for index in position)]
    others = (*used, *joined.values())
    padded = define("padded", others + tiling.pixels, convolution.at_pixel(position, indices_of(tiling.pixels)))
    inputs = transformed(scatter, points, lambda offsets: padded.at([*indices_of(others), *tiling.pixel(offsets)]))
    spread = define("spread", (*others, *grid, *points) if by_tile else (*points, *others, *grid), inputs)
    spread = Form((*points, *others, *grid), spread.value)

    factors = (
        spread.at([*indices_of((*points, *used)), *(image.indices[place] for place in joined), *indices_of(grid)]),
        _planes(convolution, points, functools.reduce(np.kron, scale).astype(np.float32)),
    )
    rest = (*batch, *grid, *features)
    product = define(
        "product", (*points, *rest), build.apply("mul", *(build.cast(x, stage.dtype) for x in factors)), channels
    )

    outputs = transformed(gather, tiling.inner, lambda at: product.at([*map(as_index, at), *indices_of(rest)]))
    outputs = exact.divided(outputs) if exact else isolated(outputs, convolution, tiling, define)
    result = define("tiles", (*batch, *tiling.digits, *features), outputs)
    return Form(stage.axes, result.at([*indices_of(batch), *tiling.output_digits(), *indices_of(features)]))
