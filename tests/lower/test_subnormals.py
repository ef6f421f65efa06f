"""Everything but a contraction's own products follows IEEE 754, however it is fused with one."""

import numpy as np
import pytest
from support import onnx_model
from support.targets import EVERY_TARGET, compile_for

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.parametrize("target", EVERY_TARGET)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_a_tiny_epsilon_guards_and_tiny_values_compare_and_add_up(target, name, dtype):
    tiny = np.finfo(dtype).tiny
    model = onnx_model(
        f"""({name}[n] x) => ({name}[n] ratio, {name}[n] logarithm, bool[n] above, {name}[1] total) {{
            s = Add(x, e) ratio = Div(x, s) logarithm = Log(s) above = Greater(s, e) total = ReduceSum(x) }}""",
        e=np.array(tiny / 2, dtype),
    )
    x = np.resize(np.array([0, tiny / 4, np.finfo(dtype).smallest_subnormal, tiny / 64], dtype), 37)
    results, shifted = compile_for(target, model)({"x": x}), x + dtype(tiny / 2)
    np.testing.assert_array_equal(results["ratio"], x / shifted)
    np.testing.assert_allclose(results["logarithm"], np.log(shifted.astype(float)), rtol=2e-7)
    np.testing.assert_array_equal(results["above"], x > 0)
    np.testing.assert_array_equal(results["total"], [x.sum()])


def test_small_probabilities_keep_their_logarithms(target):
    model = onnx_model("(float[n] x) => (float[n] p, float[n] y) { p = Softmax(x) y = Log(p) }")
    x = np.float32([0, -87, -88, -90, -95, -103, -104.5, -1e9, -np.inf])
    results, exact = compile_for(target, model)({"x": x}), np.exp(x.astype(float))
    np.testing.assert_allclose(results["p"], exact, rtol=3e-7, atol=1e-45)
    np.testing.assert_allclose(results["y"][:5], x[:5], atol=1e-3)


@pytest.mark.parametrize("rows", [1, 50])
def test_the_prologue_and_epilogue_of_a_product_keep_subnormals(target, rows):
    model = onnx_model(
        f"""(float[{rows},96] x) => (float[{rows},80] y) {{
            s = Add(x, e) r = Div(x, s) p = MatMul(r, w) t = Add(p, e) y = Log(t) }}""",
        e=np.float32(1e-38),
        w=RNG.uniform(1, 2, (96, 80)).astype(np.float32),
    )
    y = compile_for(target, model)({"x": np.zeros((rows, 96), np.float32)})["y"]
    np.testing.assert_allclose(y, np.log(float(np.float32(1e-38))), rtol=2e-7)


def test_subnormal_weights_change_a_product_by_no_more_than_their_terms(target):
    w = RNG.standard_normal((96, 80), np.float32)
    w[::2] *= 1e-40
    x = RNG.standard_normal((50, 96), np.float32)
    run = compile_for(target, onnx_model("(float[50,96] x) => (float[50,80] y) { y = MatMul(x, w) }", w=w))
    np.testing.assert_allclose(run({"x": x})["y"], x.astype(float) @ w, atol=2e-5)
    assert any("ldmxcsr" in kernel.source for kernel in run.module.kernels) == target.is_x86


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_an_exponential_loses_its_subnormals_only_to_a_sum_that_hides_them(target, name, dtype):
    model = onnx_model(
        f"({name}[n] x) => ({name}[n] y, {name}[n] z) {{ e = Exp(x) y = Add(e, one) z = Add(tiny, e) }}",
        one=np.array(1, dtype),
        tiny=np.array(np.finfo(dtype).tiny, dtype),
    )
    x = np.array([np.nan, -np.inf, -1e9, -720, -95, -87.4, -20, 0, 3, 88.7, 89, 709.7, 710, np.inf], dtype)
    with np.errstate(over="ignore"):
        results, exact = compile_for(target, model)({"x": x}), np.exp(x)
    np.testing.assert_allclose(results["y"], exact + 1, rtol=3 * np.finfo(dtype).eps)
    np.testing.assert_allclose(results["z"], exact + np.finfo(dtype).tiny, rtol=3 * np.finfo(dtype).eps)
