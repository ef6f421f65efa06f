"""Fourier transforms against NumPy's in float64."""

import numpy as np
import pytest
from support import onnx_model

import einfuse
from einfuse._base.dtypes import DType
from einfuse._expr.index import Size, as_index
from einfuse._ops.builder import Builder
from einfuse._ops.fourier import dft
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Input, Stage
from einfuse._tensor.patterns import points

KINDS = {np.fft.fft: (2, False, False), np.fft.ifft: (2, True, False)}
KINDS |= {np.fft.rfft: (1, False, True), np.fft.irfft: (2, True, True)}


def program(function, extent, length=None):
    g, (parts, inverse, onesided) = Builder(), KINDS[function]
    x = Input("x", [Size("b").index, extent, 2, parts], DType.FLOAT32)
    return g.program([x], {"y": dft(g, x, 1, as_index(length or extent), inverse, onesided)})


def check(run, function, extent, length=None):
    x = np.random.default_rng(extent).standard_normal((2, extent, 2, KINDS[function][0]), np.float32)
    wanted = function(x.astype(float) @ np.array([1, 1j][: x.shape[-1]]), length or extent, 1)
    y = run({"x": x})["y"]
    np.testing.assert_allclose(y @ np.array([1, 1j][: y.shape[-1]]), wanted, 0, 1e-6 * np.abs(wanted).max())


@pytest.mark.parametrize("function", KINDS)
@pytest.mark.parametrize(("extent", "length"), [(1, 1), (9, 6), (4, 15), (400, 400), (131, 131), (200, 262), (9, 2310)])
def test_lengths_that_are_numbers(function, extent, length):
    check(lambda feeds: interpret(program(function, extent, length), feeds), function, extent, length)


@pytest.mark.parametrize("function", KINDS)
def test_symbolic_lengths(function):
    symbolic = program(function, Size("n").index)
    for extent in (1, 2, 7, 32, 33):
        check(lambda feeds: interpret(symbolic, feeds), function, extent)


@pytest.mark.parametrize("extent", [16384, 1009, Size("n").index])
def test_compiled(extent):
    module = einfuse.compile(program(np.fft.rfft, extent))
    for length in [extent] if isinstance(extent, int) else [1, 50, 16385]:
        check(module.run, np.fft.rfft, length)


@pytest.mark.parametrize("lengths", [(10**4, 10**5), (10007, 100003)])
def test_ten_times_the_length_is_about_ten_times_the_work(lengths):
    def work(length):
        stages = [x for x in program(np.fft.fft, length).tensors if isinstance(x, Stage)]
        return sum(points(stage).evaluate(lambda _: 1) for stage in stages)

    assert work(lengths[1]) < 16 * work(lengths[0])


def test_a_signal_of_two_axes():
    graph = '(float[2,n] x) => (float[2,f,9,2] y) { y = STFT(x, step, "", length) }'
    x = np.random.default_rng(0).standard_normal((2, 40), np.float32)
    y = einfuse.compile(onnx_model(graph, step=np.array(4), length=np.array(16)))(x)
    wanted = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 16, 1)[:, ::4])
    np.testing.assert_allclose(y @ np.array([1, 1j]), wanted, atol=1e-5)


def test_real_and_empty_bins_have_a_phase_as_exporters_compute_it():
    module = einfuse.compile(onnx_model("(float[n,4,1] x) => (float[n,3,2] y) { y = DFT<onesided=1>(x) }"))
    y = module(np.float32([[-3, 1, -3, 1], [0, 0, 0, 0]])[..., None])
    assert (y[..., 1] > 0).tolist() == [[True, False, True], [False] * 3]
    assert y[0, 1, 0] > 0 and not y[1].any()
    np.testing.assert_allclose(y[0], [[-4, 0], [0, 0], [-8, 0]], atol=1e-10)
