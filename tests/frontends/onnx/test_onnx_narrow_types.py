"""Floats of 8 bits and fewer against ml_dtypes, and GGUF's blocks against ONNX's reference."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx.reference import ReferenceEvaluator
from support import onnx_model

import einfuse
from einfuse._frontends.onnx import load
from einfuse._ops.gguf import FORMATS
from einfuse._tensor.interpreter import interpret


def newest(graph, **weights):
    model = onnx_model(graph, **weights)
    model.opset_import[0].version = 29
    return model


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_float16_is_rounded_to_the_nearest(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    code, largest = onnx.helper.np_dtype_to_tensor_dtype(dtype), float(ml_dtypes.finfo(dtype).max)
    graph = f"""(float16[n] x) => (float[n] y, float[n] z) {{
        a = Cast<to={code}>(x)  b = Cast<to={code}, saturate=0>(x)  y = Cast<to=1>(a)  z = Cast<to=1>(b) }}"""
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wanted = [values.astype(dtype).astype(np.float32) for values in (np.clip(x, -largest, largest), x)]
    assert_array_equal(einfuse.compile(newest(graph))(x), wanted)


def test_weights_of_8_bits_as_external_data(tmp_path):
    weights = np.random.default_rng(0).standard_normal((5, 4)).astype(ml_dtypes.float8_e4m3fn)
    graph = "(float[n,4] x) => (float[n,5] y) { t = Transpose(w)  v = DequantizeLinear(t, scale)  y = MatMul(x, v) }"
    onnx.save(
        newest(graph, w=weights, scale=np.float32(2)), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0
    )
    assert_array_equal(einfuse.compile(tmp_path / "m.onnx")(np.eye(4, dtype="f")), weights.T.astype("f") * 2)


@pytest.mark.parametrize(("form", "elements", "size"), [(x, *FORMATS[x][:2]) for x in FORMATS] + [("iq2_xs", 256, 74)])
def test_packed_blocks(form, elements, size):
    packed = np.random.default_rng(size).integers(0, 256, 6 * size, np.uint8)
    call = f'y = DequantizePacked<format="gguf:{form}", shape=[3,{2 * elements}]>(x)'
    model = newest(f"() => (float[3,?] y) {{ {call} }}", x=packed)
    with np.errstate(all="ignore"):
        assert_array_equal(interpret(load(model), {})["y"], ReferenceEvaluator(model).run(None, {})[0])
