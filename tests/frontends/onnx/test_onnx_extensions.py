"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close, guarded_runs, onnx_model, onnx_runtime

import einfuse
from einfuse._frontends.onnx.node import signature_of

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def case(operator, *inputs, outputs=1, constants=(), **attributes):
    """An input that is None is left out. `outputs` is a count, or says which are wanted."""
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{place}" * is_wanted for place, is_wanted in enumerate(wanted)]
    domain = "com.microsoft" * (operator != "SimplifiedLayerNormalization")
    feeds = {
        name: np.array(x, order="C")
        for place, (name, x) in enumerate(zip(names, inputs, strict=True))
        if name and place not in constants
    }
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, names, results, domain=domain, **attributes)],
        "graph",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in results if name],
        [onnx.numpy_helper.from_array(inputs[place], names[place]) for place in constants if names[place]],
    )
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    return pytest.param(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds, id=operator)


def matmul_bits(depth, bits, block, zeros=None, bias=None):
    blocks = -(-depth // block)
    packed = RNG.integers(0, 256, (72, blocks, block * bits // 8), np.uint8)
    zeros = {
        None: None,
        "packed": RNG.integers(0, 256, (72, -(-blocks * bits // 8)), np.uint8),
        "float": normal(72, blocks) + 7,
    }[zeros]
    inputs = normal(2, 5, depth), packed, normal(72, blocks), zeros, None, bias
    return case("MatMulNBits", *inputs, constants=(1, 2, 3), K=depth, N=72, bits=bits, block_size=block)


def attention(mask=None, past=None, bias=None, width=48, **attributes):
    inputs = normal(2, 5, 12), normal(12, width) / 3, normal(width), mask, past, bias
    return case("Attention", *inputs, outputs=1 + (past is not None), constants=(1, 2), num_heads=2, **attributes)


def multi_head(keys=7, bias=None, mask=None, scores=None, past=0, **attributes):
    cache = [normal(2, 2, past, 8), normal(2, 2, past, 8)] if past else []
    inputs = normal(2, 5, 16), normal(2, keys, 16), normal(2, keys, 16), bias, mask, scores, *cache
    return case("MultiHeadAttention", *inputs, outputs=1 + len(cache), num_heads=2, **attributes)


def group_query(queries, past, totals, is_packed=False, more=(), **attributes):
    batch = len(totals)
    new = [normal(batch, queries, 128), None, None] if is_packed else [normal(batch, queries, n) for n in (64, 32, 32)]
    cache = [
        normal(batch, 2, past, 16) * (np.arange(past)[:, None] < ints(totals)[:, None, None, None] - queries)
        for _ in "kv"
    ]
    lengths = ints(totals) - 1, ints(max(totals))
    return case(
        "GroupQueryAttention", *new, *cache, *lengths, *more, outputs=3, num_heads=4, kv_num_heads=2, **attributes
    )


def shared_cache(queries):
    """A layer that has no keys of its own."""
    inputs = normal(1, queries, 64), normal(1, 0, 32), normal(1, 0, 32), normal(1, 2, 6, 16), normal(1, 2, 6, 16)
    return case("GroupQueryAttention", *inputs, ints([5]), ints(6), outputs=3, num_heads=4, kv_num_heads=2)


def small(dtype, *shape):
    """Bytes whose products do not saturate in ONNX Runtime's kernels for AVX2."""
    return RNG.integers(*((-40, 40) if dtype is np.int8 else (90, 170)), shape).astype(dtype)


def scaled(x, scale=0.05):
    return x, np.float32(scale), small(x.dtype.type)


def quantized_lstm(directions, columns=(), **attributes):
    parameters = [RNG.random((directions, *columns), np.float32) / 50, np.zeros((directions, *columns), np.int8)] * 2
    weights = small(np.int8, directions, 6, 20), small(np.int8, directions, 5, 20), normal(directions, 40)
    inputs = normal(4, 2, 6), *weights, None, normal(directions, 2, 5), None, None, *parameters
    return case("DynamicQuantizeLSTM", *inputs, outputs=3, constants=(1, 2, 8, 9, 10, 11), hidden_size=5, **attributes)


def gather_blocks(dtype, bits, has_zeros, gather_axis=0):
    count = 8 // bits if dtype is np.uint8 else 1
    data, zeros = (RNG.integers(0, 256, (10, -(-width // count))).astype(dtype) for width in (96, 3))
    inputs = data, ints([[9, 0, -2]], np.int64), normal(10, 3), zeros if has_zeros else None
    return case("GatherBlockQuantized", *inputs, constants=(0, 2, 3), bits=bits, block_size=32, gather_axis=gather_axis)


BYTES, SIGNED, OUT = small(np.uint8, 2, 4, 6, 5), small(np.int8, 5, 24), (np.float32(0.047), np.uint8(120))
X, ROW, IDS = normal(2, 5, 16), normal(16), ints([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
FLAGS, TABLES = ints([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]), (normal(12, 8), normal(12, 8))
CASES = [
    case("BiasGelu", X, ROW),
    case("FastGelu", X),
    case("FastGelu", X, ROW),
    case("SimplifiedLayerNormalization", X, ROW, epsilon=1e-3),
    case("SkipLayerNormalization", X, normal(5, 16), ROW, normal(16), normal(16), outputs=(1, 0, 0, 1)),
    case("SkipLayerNormalization", X, normal(2, 5, 16), ROW, epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", X, normal(2, 5, 16), ROW, normal(16), outputs=(1, 0, 0, 1)),
    case(
        "EmbedLayerNormalization", IDS, FLAGS, normal(10, 16), normal(7, 16), normal(2, 16), ROW, ROW, FLAGS, outputs=3
    ),
    case(
        "EmbedLayerNormalization", IDS, None, normal(10, 16), normal(10, 16), None, ROW, ROW, None, IDS[:1], outputs=2
    ),
    *(matmul_bits(128, 4, 32), matmul_bits(96, 4, 32, "packed", normal(72)), matmul_bits(70, 4, 16, "float")),
    *(matmul_bits(128, 8, 64), matmul_bits(128, 2, 32, "packed")),
    case("RotaryEmbedding", normal(2, 5, 32), IDS.astype(np.int64), *TABLES),
    case("RotaryEmbedding", normal(2, 3, 5, 16), ints([4], np.int64), *TABLES, interleaved=1),
    case("RotaryEmbedding", normal(2, 5, 48), IDS.astype(np.int64), *TABLES, num_heads=2, rotary_embedding_dim=16),
    *(attention(), attention(FLAGS), attention(ints([3, 5])), attention(ints([4, 5, 1, 0]), mask_filter_value=-2.0)),
    *(attention(ints(RNG.random((2, 5, 5)) < 0.7), scale=0.2), attention(bias=normal(1, 2, 5, 5), unidirectional=1)),
    *(attention(past=normal(2, 2, 2, 3, 8), unidirectional=1), attention(width=40, qkv_hidden_sizes=[16, 16, 8])),
    *(multi_head(), multi_head(5, normal(48), FLAGS), multi_head(mask=ints([3, 6]), scores=normal(2, 1, 5, 7))),
    *(multi_head(5, unidirectional=1), multi_head(5, past=4, unidirectional=1)),
    case("MultiHeadAttention", X, normal(2, 2, 7, 8), normal(2, 2, 7, 8), normal(48), num_heads=2),
    *(group_query(5, 0, [5, 5]), group_query(1, 6, [7, 4]), group_query(3, 4, [7], is_packed=True, softcap=1.5)),
    *(group_query(1, 9, [6, 3], local_window_size=3), group_query(6, 0, [6], local_window_size=2, scale=0.3)),
    group_query(1, 6, [7, 4], more=TABLES, do_rotary=1),
    group_query(4, 0, [4, 4], is_packed=True, more=TABLES, do_rotary=1, rotary_interleaved=1),
    group_query(1, 6, [7], more=(*TABLES, ints([[9]], np.int64), normal(1, 4, 1, 7)), do_rotary=1),
    group_query(4, 0, [4, 4], more=(*TABLES, ints([[2, 9, 1, 0], [5, 5, 5, 5]], np.int64)), do_rotary=1),
    *(shared_cache(6), shared_cache(1)),
    *(case("Gelu", X), case("QuickGelu", X), case("QuickGelu", X, alpha=1.0), case("CDist", X[0], X[1, :3])),
    case("FusedMatMul", X, X, alpha=0.3, transB=1),
    case("FusedMatMul", normal(5, 2, 3, 4), normal(2, 3, 5, 6), transA=1, transBatchA=1),
    case("FusedGemm", X[0], X[1], normal(5), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("FusedGemm", X[0], X[1], transA=1, activation="Tanh"),
    case("FusedConv", normal(1, 3, 6, 6), normal(4, 3, 3, 3), normal(4), normal(1, 4, 4, 4), activation="Relu"),
    case("FusedConv", X, normal(4, 5, 3), pads=[1, 1], activation="Clip", activation_params=[0.0, 6.0]),
    case("DynamicQuantizeMatMul", normal(3, 7, 5), SIGNED, normal(24), small(np.int8, 24), normal(24), constants=[1]),
    case("MatMulIntegerToFloat", BYTES, SIGNED, np.float32(0.1), normal(24), np.uint8(99), np.int8(3), normal(24)),
    *(quantized_lstm(1), quantized_lstm(2, [20], direction="bidirectional")),
    case(
        "QAttention",
        small(np.uint8, 2, 5, 5),
        SIGNED,
        normal(24),
        np.float32(0.02),
        np.float32(0.03),
        FLAGS,
        np.uint8(128),
        np.int8(1),
        num_heads=2,
    ),
    case(
        "QEmbedLayerNormalization",
        IDS,
        FLAGS,
        *(small(np.uint8, *n, 16) for n in ([10], [7], [2], [], [])),
        FLAGS,
        *np.abs(normal(5)) / 20,
        *small(np.uint8, 5),
        outputs=2,
    ),
    case("QGemm", *scaled(BYTES[0, 0]), *scaled(SIGNED.T), ints(range(24)), alpha=0.5, transB=1),
    case("QGemm", *scaled(BYTES[0, 0], 0.011), *scaled(SIGNED), None, *OUT),
    case("QLinearAdd", *scaled(BYTES, 0.031), *scaled(BYTES[0, 0, 0]), *OUT),
    case("QLinearMul", *scaled(BYTES, 0.031), *scaled(BYTES[0, 0, 0]), *OUT),
    case("QLinearWhere", BYTES > 130, *scaled(BYTES, 0.031), *scaled(BYTES[0, 0, 0]), *OUT),
    case("QLinearConcat", *OUT, *scaled(BYTES, 0.031), *scaled(BYTES[:, :2]), axis=1),
    case("QLinearAveragePool", *scaled(BYTES), *OUT, kernel_shape=[3, 3], pads=[1, 0, 1, 0]),
    case("QLinearGlobalAveragePool", *scaled(BYTES), *OUT, channels_last=1),
    case("QLinearLeakyRelu", *scaled(BYTES), *OUT, alpha=0.13),
    case("QLinearSigmoid", *scaled(BYTES), np.float32(1 / 256), np.uint8(0)),
    case("QLinearSoftmax", *scaled(BYTES), np.float32(1 / 256), np.uint8(0), opset=13, axis=1),
    case("QLinearConv", *scaled(BYTES, 0.011), *scaled(small(np.int8, 3, 5, 2, 2), 0.013), *OUT, channels_last=1),
    case("NhwcMaxPool", BYTES, kernel_shape=[2, 2]),
    case("QuantizeLinear", X, np.float32(1e-4), np.int16(5)),
    case("DequantizeLinear", *scaled(BYTES)),
    *(gather_blocks(np.uint8, bits, has_zeros) for bits, has_zeros in ((4, False), (4, True), (8, True), (2, False))),
    *(gather_blocks(ml_dtypes.int4, 4, True), gather_blocks(ml_dtypes.uint4, 4, False, gather_axis=1)),
]


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_operator(model, feeds):
    for actual in guarded_runs(einfuse.compile(model).run, feeds):
        assert_close(actual, onnx_runtime(model)(feeds))


@pytest.mark.parametrize(
    ("refused", "reason"),
    [
        (case("Inverse", X), "unsupported operators: com.microsoft.Inverse"),
        (attention(do_rotary=1), "do_rotary is not supported"),
        (group_query(1, 2, [3], k_quant_type="PER_TENSOR"), "k_quant_type is not supported"),
        (group_query(1, 2, [3], more=(None,) * 4 + (normal(4),)), "cannot take 12 input"),
    ],
)
def test_what_is_not_implemented_is_refused(refused, reason):
    with pytest.raises(einfuse.Error, match=reason):
        einfuse.compile(refused.values[0])


def test_every_attribute_is_known_with_its_default():
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        if schema.domain == "com.microsoft" and (ours := signature_of(f"com.microsoft.{schema.name}", 1)):
            for name, attribute in schema.attributes.items():
                default = onnx.AttributeProto.FromString(attribute._default_value)
                if default.type:
                    found, wanted = map(onnx.helper.get_attribute_value, (ours.defaults[name], default))
                    assert found == wanted, (schema.name, name)


def test_a_model_that_onnx_runtime_has_optimised(tmp_path):
    graph = """(float[n,3,8,8] x) => (float[n,4] y) {
        c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) f = Flatten(r)
        m = Gemm(f, v) t = Tanh(m) s = Sigmoid(t) u = Mul(t, s)
        k = Transpose(p) h = MatMul(u, k) y = Mul(h, half) }"""
    model = onnx_model(graph, w=normal(2, 3, 3, 3), v=normal(128, 4) / 9, p=normal(4, 4), half=np.float32(0.5))
    for name in ("model.onnx", "model.ort"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / name)
        onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    feeds = {"x": normal(2, 3, 8, 8)}
    assert_close(einfuse.compile(tmp_path / "model.onnx").run(feeds), onnx_runtime(model)(feeds))
    for source in (tmp_path / "model.ort", (tmp_path / "model.ort").read_bytes()):
        with pytest.raises(einfuse.Error, match=r"ONNX Runtime's own \.ort format"):
            einfuse.InferenceSession(source)
