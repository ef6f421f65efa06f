"""Winograd's rewriting, at every tile size, against ONNX Runtime."""

import re

import numpy as np
import pytest
from support import assert_close, guarded_runs, onnx_model, onnx_runtime

import einfuse
from einfuse._frontends.onnx import load
from einfuse._rewrite.operands import separate_operands
from einfuse._rewrite.views import compose_views
from einfuse._rewrite.winograd import use_winograd
from einfuse._target.cpu import AVX2
from einfuse._tensor.interpreter import interpret

# The window, its dilations and strides, and the image.
CASES = [
    ((3,), (1,), (1,), (29,)),
    ((5,), (3,), (1,), (41,)),
    ((3, 3), (1, 1), (1, 1), (13, 9)),
    ((3, 3), (2, 3), (1, 1), (11, 17)),
    ((5, 5), (1, 1), (1, 1), (9, 12)),
    ((2, 2), (1, 1), (1, 1), (7, 11)),
    ((1, 4), (1, 1), (1, 1), (5, 18)),
    ((7, 3), (1, 1), (1, 1), (9, 10)),
    ((3, 3), (1, 1), (2, 1), (9, 14)),
    ((3, 3, 3), (1, 1, 1), (1, 1, 1), (4, 6, 9)),
]


def convolution(window, dilations, strides, image, channels):
    rng = np.random.default_rng(0)
    dims, pads = ",".join("dhw"[: len(image)]), [1] * len(image) + [2] * len(image)
    model = onnx_model(
        f"(float[n,{channels},{dims}] x) => (float[n,{channels},{','.join('?' * len(image))}] y) {{"
        f"c = Conv<dilations={list(dilations)}, strides={list(strides)}, pads={pads}>(x, weights) y = Relu(c) }}",
        weights=rng.standard_normal((channels, channels, *window), np.float32),
    )
    return model, {"x": rng.standard_normal((2, channels, *image), np.float32)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_pinned", [True, False])
def test_every_tile_size_is_right(case, is_pinned):
    model, feeds = convolution(*case, channels=3)
    program = separate_operands(
        compose_views(load(model, {"x": feeds["x"].shape} if is_pinned else {}, {})), lambda _: False
    )
    offered = set()
    use_winograd(program, AVX2, lambda kind, stages, best, sizes: offered.update(sizes) or 1)
    assert len(offered) > 1
    for size in offered - {1}:
        rewritten = use_winograd(program, AVX2, lambda *_, size=size: size)
        assert any(tensor.name.endswith("_spread") for tensor in rewritten.tensors)
        assert_close(interpret(rewritten, feeds), onnx_runtime(model)(feeds), size)


@pytest.mark.parametrize("case", CASES)
def test_wide_convolutions_are_right_when_compiled(case):
    model, feeds = convolution(*case, channels=136)
    for actual in guarded_runs(einfuse.compile(model, {"x": feeds["x"].shape}).run, feeds):
        assert_close(actual, onnx_runtime(model)(feeds))


def plain_sums(x, weights):
    """A 3 x 3 convolution padded by 1 in float64, and the sums of the magnitudes of its terms."""
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x[0].astype(float), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    with np.errstate(all="ignore"):
        return [np.einsum("chwrs,fcrs->fhw", f(windows), f(weights.astype(float)))[None] for f in (np.asarray, np.abs)]


def compiled(weights, shape):
    graph = "(float[1,48,h,w] x) => (float[1,48,h,w] y) { y = Conv<pads=[1,1,1,1]>(x, weights) }"
    module = einfuse.compile(onnx_model(graph, weights=weights), shape and {"x": shape})
    return module, any("wanted" in code.stages for code in module._executable.program.codes)


@pytest.mark.parametrize("is_pinned", [True, False])
def test_an_output_depends_on_its_own_window_alone(is_pinned):
    rng, shape = np.random.default_rng(0), (1, 48, 42, 37)
    weights = rng.standard_normal((48, 48, 3, 3), np.float32)
    module, is_transformed = compiled(weights, shape if is_pinned else None)
    assert is_transformed
    for value in (0, 1e-30, 40, -9999, 1e20, 1e36, np.inf, np.nan):
        x = rng.standard_normal(shape, np.float32)
        for row, column, side in rng.integers([0, 0, 1], [42, 37, 7], (5, 3)):
            x[0, : 1 if abs(value) > 1 else None, row : row + side, column : column + side] = value
        (wanted, terms), actual = plain_sums(x, weights), module(x)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(actual[~finite], wanted[~finite])
        assert (np.abs(actual[finite] - wanted[finite]) <= 1e-4 * terms[finite]).all(), value


@pytest.mark.parametrize("kind", ["whole", "masked", "blind"])
def test_weights_that_count_or_ignore_pixels_are_summed_plainly(kind):
    rng = np.random.default_rng(0)
    weights, x = rng.standard_normal((48, 48, 3, 3), np.float32), np.float32(rng.integers(0, 256, (1, 48, 40, 40)))
    if kind == "whole":
        weights = np.rint(4 * weights)
    elif kind == "masked":
        weights[:, :, 2], x[:, :, 20] = 0, 1e6
    else:
        weights[0, 1:], x[:, 1:], x[0, 0, 20, 20] = 0, 1e7, 1e6
    module, is_transformed = compiled(weights, x.shape)
    wanted, terms = plain_sums(x, weights)
    assert not is_transformed
    assert (np.abs(module(x) - wanted) <= 1e-5 * terms * (kind != "whole")).all()


@pytest.mark.parametrize("is_pinned", [True, False])
def test_few_channels_pass_through_the_three_stages_in_one_kernel(is_pinned):
    weights = np.random.default_rng(0).standard_normal((48, 48, 3, 3), np.float32)
    model = onnx_model(
        """(float[1,48,h,w] x) => (float[1,48,1,1] y) {
            c = Conv<pads=[1,1,1,1]>(x, weights) r = Relu(c)
            d = Conv<pads=[1,1,1,1]>(r, weights) y = GlobalMaxPool(d) }""",
        weights=weights,
    )
    feeds = {"x": np.random.default_rng(1).standard_normal((1, 48, 70, 61), np.float32)}
    module = einfuse.compile(model, {"x": feeds["x"].shape} if is_pinned else None, threads=2)
    stages = [re.findall(r"^  conv_(spread|product|tiles)", x.explanation, re.MULTILINE) for x in module.kernels]
    assert [names for names in stages if names] == [["spread", "product", "tiles"]] * 2
    for actual in guarded_runs(module.run, feeds):
        assert_close(actual, onnx_runtime(model)(feeds))
