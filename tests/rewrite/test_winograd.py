"""Winograd's rewriting, at every tile size, against ONNX Runtime."""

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
    program = separate_operands(compose_views(load(model, {"x": feeds["x"].shape} if is_pinned else {}, {})))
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
