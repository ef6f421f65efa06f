"""Values on the way to a result that its own type could not hold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import onnx_model

import einfuse
from einfuse._frontends.onnx import load
from einfuse._tensor.ir import Stage


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_a_mean_of_integers_does_not_wrap(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = rng.integers(limits.min, limits.max, (12, 300), dtype)
    x[0], x[1], x[2, :-1] = limits.max, limits.min, 7
    graph = f"({dtype}[n,k] x) => ({dtype}[n] y) {{ y = ReduceMean<keepdims=0>(x, axes) }}"
    wanted = [abs(total) // 300 * (1 if total > 0 else -1) for total in map(sum, x.tolist())]
    assert einfuse.compile(onnx_model(graph, axes=np.array([1])))(x).tolist() == wanted


def test_a_norm_of_integers_does_not_wrap():
    module = einfuse.compile(onnx_model("(int32[2] x) => (int32[1] y) { y = ReduceL2(x) }"))
    assert module([300_000, 400_000]) == 500_000


def test_a_float16_norm_spelt_out_does_not_overflow():
    graph = """(float16[n,64] x) => (float16[n,64] y) {
        squares = Pow(x, two)
        turned = Transpose(squares)
        variance = ReduceMean(turned, first)
        column = Transpose(variance)
        spread = Sqrt(column)
        y = Div(x, spread) }"""
    x = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float16)
    x[:, 5] = 3000
    wanted = x / np.sqrt(np.mean(x.astype(float) ** 2, 1, keepdims=True))
    y = einfuse.compile(onnx_model(graph, two=np.float16(2), first=np.array([0])))(x)
    assert_allclose(y, wanted.astype(np.float16), rtol=1e-3, strict=True)


def test_float16_is_rounded_at_outputs_and_casts_alone():
    graph = """(float16[2] x) => (float16[2] big, float16[2] kept, float[2] wide, float16[2] rounded) {
        big = Mul(x, x)
        kept = Div(big, x)
        wide = Cast<to=1>(big)
        narrow = Cast<to=10>(wide)
        rounded = Div(narrow, x) }"""
    outputs = einfuse.compile(onnx_model(graph))(np.float16([300, 2]))
    assert_array_equal(outputs, [[np.inf, 4], [300, 2], [90000, 4], [np.inf, 2]])


def test_float16_tables_and_caches_are_not_widened():
    graph = """(int64[n] ids, float16[p,64] past) => (float16[t,64] present, float16[t,64] y) {
        rows = Gather(table, ids)
        new = Tanh(rows)
        present = Concat<axis=0>(past, new)
        y = Exp(present) }"""
    program = load(onnx_model(graph, table=np.ones((1000, 64), np.float16)))
    readers = [x for x in program.tensors if isinstance(x, Stage) and {"table", "past"} & {y.name for y in x.operands}]
    assert [str(stage.dtype) for stage in readers] == ["float16"] * 2
