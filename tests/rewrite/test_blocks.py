"""Products of operands that are quantised by blocks are sums of integer dot products, and lose nothing more."""

import numpy as np
import onnx
import pytest
from support import assert_close, onnx_model, onnx_runtime
from support.language_models import BLOCK_TYPES, dequantized, random_matrix
from support.targets import EVERY_TARGET, compile_for, ways_to_run

import einfuse
from einfuse._base.dtypes import DType
from einfuse._expr.index import Size, as_index
from einfuse._ops.builder import Builder
from einfuse._ops.contractions import matmul
from einfuse._ops.gguf import dequantize_packed
from einfuse._ops.indexing import gather
from einfuse._ops.quantization import rounded_by_blocks
from einfuse._ops.views import transpose
from einfuse._target.resolve import resolve_target
from einfuse._tensor.ir import Constant, Input

HOST = resolve_target("cpu")
COLUMNS, DEPTH = 75, 512


def rounded(x, block=32):
    blocks = x.reshape(*x.shape[:-1], -1, block)
    top = np.abs(blocks).max(-1, keepdims=True)
    return (np.rint(blocks * (127 / np.maximum(top, np.float32(1e-30)))) * np.float64(top) / 127).reshape(x.shape)


def tied(kind, rows, fill=None):
    """A product and an embedding that share their weights."""
    stored, g = random_matrix(np.random.default_rng(0), kind, COLUMNS, DEPTH, fill), Builder()
    x, ids = Input("x", [rows, DEPTH], DType.FLOAT32), Input("ids", [COLUMNS], DType.INT64)
    w = dequantize_packed(g, Constant("w", stored.reshape(-1)), kind.lower(), [as_index(COLUMNS), as_index(DEPTH)])
    outputs = {"y": matmul(g, rounded_by_blocks(g, x), transpose(g, w, [1, 0])), "rows": gather(g, w, ids, 0)}
    return g.program([x, ids], outputs), stored


def check(run, weights, rows):
    x, ids = np.random.default_rng(rows).standard_normal((rows, DEPTH), np.float32), np.arange(COLUMNS)[::-1].copy()
    x[0, :32] = 0
    assert_close(run({"x": x, "ids": ids}), {"y": np.float32(rounded(x) @ weights.T), "rows": np.float32(weights[ids])})


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_block_type_is_exact_and_stays_small(kind):
    program, stored = tied(kind, 1)
    run = compile_for(HOST, program)
    check(run, dequantized(stored, kind), 1)
    growth = 2.1 if kind.startswith("IQ") else 1.45 if kind in ("Q2_K", "Q3_K") else 1.12  # five columns are padding
    assert not HOST.dot or run.module._compiled().weights.size < growth * stored.size


@pytest.mark.parametrize(("kind", "rows"), [("Q4_K", 1), ("Q8_0", 7), ("Q6_K", 3)])
@pytest.mark.parametrize("target", EVERY_TARGET)
def test_every_target(target, kind, rows):
    program, stored = tied(kind, rows)
    check(compile_for(target, program), dequantized(stored, kind), rows)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q6_K", "Q8_0"])
@pytest.mark.parametrize("target", ways_to_run("x86-64-v3"))
def test_sums_in_int16_hold_the_largest_products(target, kind):
    program, stored = tied(kind, 1, fill=0x7F if kind == "Q8_0" else 0xFF)
    x, weights = np.full((1, DEPTH), -3, np.float32), dequantized(stored, kind)
    y = compile_for(target, program)({"x": x, "ids": np.arange(COLUMNS)})["y"]
    np.testing.assert_allclose(y, x @ weights.T, 1e-5)


def test_any_number_of_rows_reads_one_copy_of_the_weights():
    program, stored = tied("Q5_0", Size("rows").index)
    run = compile_for(HOST, program)
    for rows in (1, 2, 3, 5, 6, 14, 1300):
        check(run, dequantized(stored, "Q5_0"), rows)
    assert not HOST.dot or run.module._compiled().weights.size < 1.12 * stored.size
    x = np.ones((4, DEPTH), np.float32)
    x[0, 5], x[1, 40], x[2] = np.nan, np.inf, 1e-42
    y = run({"x": x, "ids": np.arange(COLUMNS)})["y"]
    assert not np.isfinite(y[:2]).any() and np.isfinite(y[2:]).all()


def matmul_bits(bits, block, zeros, level, depth=256):
    random, blocks = np.random.default_rng(0), -(-depth // block)
    weights = {
        "w": random.integers(256, size=(40, blocks, block * bits // 8), dtype=np.uint8),
        "scales": random.standard_normal((40, blocks), np.float32),
    }
    if zeros:
        weights["zeros"] = random.integers(256, size=(40, -(-blocks * bits // 8)), dtype=np.uint8)
    node = f"com.microsoft.MatMulNBits<K={depth}, N=40, bits={bits}, block_size={block}, accuracy_level={level}>"
    model = onnx_model(
        f"(float[2,3,{depth}] x) => (float[2,3,40] y) {{ y = {node}(x, {', '.join(weights)}) }}", **weights
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, False), (4, 16, True), (8, 128, True), (2, 64, False)])
def test_the_file_may_ask_for_activations_in_bytes(bits, block, zeros):
    x = np.random.default_rng(1).standard_normal((2, 3, 256), np.float32)
    module = einfuse.compile(matmul_bits(bits, block, zeros, 4))
    exact = onnx_runtime(matmul_bits(bits, block, zeros, 0))
    assert_close(module.run({"x": x}), exact({"x": np.float32(rounded(x, min(block, 32)))}))
    assert not HOST.dot or any(code.units for code in module._compiled().program.codes)


@pytest.mark.skipif(not HOST.dot, reason="the host has no integer dot product")
def test_a_product_after_a_cache_uses_dot_products_too():
    model = matmul_bits(4, 32, False, 4)
    graph = onnx_model("""(float[2,3,256] new, float[2,p,256] past) => (float[2,?,256] x, float[2,?,40] y) {
        a = Relu(new) b = Relu(new) c = Add(a, b) x = Concat<axis=1>(past, c) }""").graph
    graph.node.extend(model.graph.node)
    graph.initializer.extend(model.graph.initializer)
    model.graph.CopyFrom(graph)
    assert any(code.units for code in einfuse.compile(model, state={"past": "x"})._compiled().program.codes)


def test_a_row_that_is_not_whole_blocks_stays_in_float32():
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 3, 80), np.float32)}
    wanted = onnx_runtime(matmul_bits(4, 32, True, 0, 80))(feeds)
    assert_close(einfuse.compile(matmul_bits(4, 32, True, 4, 80)).run(feeds), wanted)


@pytest.mark.skipif(not HOST.dot, reason="the host has no integer dot product")
def test_only_medium_precision_rounds_activations_unasked():
    random = np.random.default_rng(0)
    x, w = random.standard_normal((6, 128), np.float32), random.integers(-128, 128, (128, 48), np.int8)
    scales = random.random((2, 48), np.float32)
    model = onnx_model(
        "(float[6,128] x) => (float[6,48] y) { v = DequantizeLinear<axis=0, block_size=64>(w, s) y = MatMul(x, v) }",
        w=w,
        s=scales,
    )
    model.opset_import[0].version, model.ir_version = 21, 10
    for precision, operand in (("highest", x), ("medium", rounded(x))):
        wanted = {"y": np.float32(operand @ (w * scales.repeat(64, 0)))}
        assert_close(einfuse.compile(model, precision=precision).run({"x": x}), wanted)
