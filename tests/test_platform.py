"""The main jobs, in brief. `.ci/platforms` runs this on Windows under Wine, and on AArch64 under QEMU."""

import importlib.metadata
import platform
import sys

import numpy as np
import onnx
import pytest
from support import assert_close, assert_same, onnx_model

import einfuse
from einfuse._build import kernels
from einfuse._target.host import host_target

RNG = np.random.default_rng(0)


def test_a_float32_model_from_its_file_from_the_cache_and_saved(tmp_path, monkeypatch):
    w = RNG.standard_normal((96, 80), np.float32)
    model = onnx_model("(float[n,96] x) => (float[n,80] y) { t = MatMul(x, w) y = Softmax(t) }", w=w)
    monkeypatch.setenv("EINFUSE_CACHE", str(tmp_path / "caché ünd more"))
    onnx.save(model, path := tmp_path / "模型 é.onnx")
    feeds = {"x": RNG.standard_normal((700, 96), np.float32)}
    expected = einfuse.compile(path, threads=3).run(feeds)
    powers = np.exp(feeds["x"].astype(float) @ w)
    assert_close(expected, {"y": np.float32(powers / powers.sum(1, keepdims=True))})
    monkeypatch.setattr(kernels, "compile_variant", None)
    einfuse.compile(path, threads=3).save(saved := path.with_suffix(".efm"))
    loaded = einfuse.load(saved)
    loaded.save(saved)  # over the file that it came from
    assert_same(loaded.run(feeds), expected)
    assert_same(einfuse.load(saved, threads=5).run(feeds), expected)


def test_an_int8_model_is_exact_and_uses_the_dot_product_of_an_arm_core():
    w, x = RNG.integers(-128, 128, (128, 64), np.int8), RNG.integers(0, 256, (24, 128), np.uint8)
    module = einfuse.compile(onnx_model("(uint8[24,128] x) => (int32[24,64] y) { y = MatMulInteger(x, w) }", w=w))
    np.testing.assert_array_equal(module(x), x.astype(np.int32) @ w)
    if platform.machine() in ("aarch64", "arm64"):
        # NumPy finds the features by itself.
        has_it = np._core._multiarray_umath.__cpu_features__["ASIMDDP"]
        assert ("dotprod" in host_target().features) == has_it
        assert any("neon.sdot" in x.source or "mmla" in x.source for x in module.kernels) == has_it


def test_a_loop_and_a_failed_check():
    model = onnx_model(
        """(float[3] x, int64 trips, int64[1] at) => (float[1] y) {
        z = Loop(trips, , x) <body = step (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
            d = Identity(c) t = Add(s, x) }>
        y = Gather(z, at) }"""
    )
    module = einfuse.compile(model)
    with pytest.raises(einfuse.Error, match="out of range"):
        module([1, 2, 3], 9, [3])
    assert module([1, 2, 3], 9, [2]) == 30


def test_the_version_is_that_of_the_installed_package():
    if "site-packages" not in sys.modules["einfuse"].__file__:
        pytest.skip("einfuse is not installed")
    assert einfuse.__version__ == importlib.metadata.version("einfuse")
