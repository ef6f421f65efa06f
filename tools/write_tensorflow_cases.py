"""Writes the tests' tensorflow_cases.zip: small frozen graphs, with inputs and what TensorFlow computes from them.

The tests only read that file. Run this, in an environment with TensorFlow, after adding a case.
"""

import inspect
import io
import itertools
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.meta_graph import strip_graph_default_valued_attrs

raw, v1, layers, rng = tf.raw_ops, tf.compat.v1, keras.layers, np.random.default_rng(0)
CASES = {}


def normal(*shape):
    return np.asarray(rng.standard_normal(shape), np.float32)


def integers(low, high, *shape):
    return rng.integers(low, high, shape, np.int32)


def record(name, graph, feeds, outputs):
    """Attributes with their default values are left out, as some exporters do."""
    holder = v1.MetaGraphDef(graph_def=graph)
    strip_graph_default_valued_attrs(holder)
    holder.graph_def.ClearField("debug_info")
    arrays = {f"input {key}": value for key, value in feeds.items()} | {f"output {k}": v for k, v in outputs.items()}
    CASES[name] = holder.graph_def.SerializeToString(deterministic=True), arrays


def case(name, function, *arrays, free=1, lower=True, xla=False):
    """The first `free` axes of each input are left unknown. Only with `xla` does TensorFlow run NCHW on a CPU."""
    specs = [
        tf.TensorSpec([None] * min(free, x.ndim) + [*x.shape[free:]], x.dtype, f"x{i}") for i, x in enumerate(arrays)
    ]
    traced = tf.function(lambda *xs: tf.nest.flatten(function(*xs)), autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=lower)
    run = tf.function(lambda *xs: frozen(*xs), jit_compile=xla)
    results = zip(frozen.outputs, run(*map(tf.constant, arrays)), strict=True)
    feeds = {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
    record(name, frozen.graph.as_graph_def(), feeds, {tensor.op.name: value.numpy() for tensor, value in results})


def each(names, *operands):
    functions = [getattr(raw, name) for name in names.split()]
    return [f(**dict(zip(inspect.signature(f).parameters, operands, strict=False))) for f in functions]


def elementwise():
    x = np.array([-np.inf, -7.5, -2.5, -1, -0.3, -0.0, 0, 0.5, 1, 1.5, 4, 8, np.inf, np.nan], np.float32)
    unary = (
        "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Log Log1p Neg Sin Sinh Sqrt Tan"
    )
    unary += " Tanh Rint Round Elu Selu Inv Reciprocal IsFinite IsInf IsNan Relu Relu6 Rsqrt Sigmoid Sign Softplus"
    case("unary", lambda x: each(f"{unary} Softsign Square LeakyRelu ZerosLike OnesLike", x), x)
    both = "Add AddV2 Sub Mul Div FloorDiv FloorMod Mod TruncateMod TruncateDiv Maximum Minimum SquaredDifference"
    both += " Equal NotEqual Less LessEqual Greater GreaterEqual"
    floats = f"{both} RealDiv Atan2 DivNoNan MulNoNan Pow"
    case("binary", lambda a, b: each(floats, a, b), x[1:-2, None], x[[1, 2, 3, 6, 7, 9, 10]], free=0)
    ints = f"{both} BitwiseAnd BitwiseOr BitwiseXor"
    case("integer", lambda a, b: each(ints, a, b), integers(-9, 9, 8, 1), np.array([-4, -1, 2, 3], np.int32), free=0)

    def others(x):
        logic = each("LogicalAnd LogicalOr", x > 0, x < 1)
        choices = [v1.where(x[:, 0] > 0, x, -x), tf.where(x[0] > 0, x, 2.0), tf.clip_by_value(x, -0.5, x[0] + 3)]
        casts = [tf.cast(x * 3, dtype) for dtype in (tf.int64, tf.bool, tf.float16, tf.float64)]
        halves = tf.cast(x, tf.float16) * tf.constant([1.5, 2, 2], tf.float16)
        return logic, choices, casts, halves, tf.add_n([x, x, x * x]), tf.nn.leaky_relu(x, 0.1), x**3

    case("choices", others, normal(3, 3))


def shapes():
    def moves(x):
        n, rank = tf.shape(x)[0], raw.Rank(input=x)
        yield tf.reshape(x, [n, -1]), tf.reshape(x, tf.stack([n * 4, 6])), tf.transpose(x, [2, 0, 1]), rank, tf.size(x)
        yield tf.squeeze(x[:, :1], 1), tf.expand_dims(x, -2), tf.tile(x, [1, 2, 1]), tf.reverse(x, [0, -1])
        yield tf.concat([x, x[:, :2]], -2), tf.stack([x, -x], 2), tf.unstack(x, axis=1), tf.split(x, 3, -1)
        yield tf.split(x, [1, -1, 2], 2), tf.slice(x, [1, 0, 2], [-1, 3, 2]), tf.broadcast_to(x[:, :1], [2, n, 3, 6])
        yield tf.fill([n, 2], 3.5), tf.range(1, n * 3, 2), tf.range(0.5, 3.0, 0.75), tf.shape_n([x, x[0]])
        yield [tf.pad(x, [[0, 0], [1, 2], [3, 0]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
        yield tf.pad(x, [[1, 0], [0, 0], [0, 2]], constant_values=7), tf.linalg.band_part(x, 1, -1)
        yield tf.linalg.band_part(x, 0, 2), x[..., None, -1], x[::-1, 1, None, -9:5:2], x[n - 1], x[:, -9::-1]

    case("moves", lambda x: list(moves(x)), normal(3, 4, 6))

    def blocks(x):
        spread = tf.space_to_batch(x, [2, 3], [[0, 0], [1, 1]])
        return spread, tf.batch_to_space(spread, [3, 2], [[1, 0], [0, 2]]), tf.nn.space_to_depth(x, 2)

    case("blocks", lambda x: [blocks(x), tf.nn.depth_to_space(x, 2)], normal(2, 4, 4, 8))

    def lookups(x, i):
        yield tf.gather(x, i, axis=1), tf.gather(x, i, axis=2, batch_dims=1), tf.gather_nd(x, i % 3)
        yield tf.one_hot(i - 1, 3), tf.one_hot(i, 4, 5.0, -1.0, axis=1), tf.scatter_nd(i % 3, x[:, 0], [3, 3, 5])
        yield tf.tensor_scatter_nd_add(x, i % 3, x[:, 0]), tf.tensor_scatter_nd_update(x, [[1, 2]], x[0, :1])
        yield tf.reverse_sequence(x, i[:, 0], 1)

    case("lookups", lambda *xs: list(lookups(*xs)), normal(3, 4, 5), integers(0, 4, 3, 2))

    def reductions(x):
        yield each("Sum Prod Max Min Mean EuclideanNorm", x, [0, -1]), each("Sum Mean", x, [1], True)
        yield each("All Any", x > 0, [2]), each("Sum", x, tf.zeros([0], tf.int32)), each("ArgMax ArgMin", x, 1)
        yield tf.argmax(x, -1, tf.int32), tf.cumsum(x, 1, True, True), tf.math.cumprod(x, -1)
        yield tf.nn.softmax(x), tf.nn.log_softmax(x)

    case("reductions", lambda x: list(reductions(x)), normal(2, 4, 3))


def windows():
    def convolutions(x, layout="NHWC"):
        pads = [(1, 2), (0, 1)]
        explicit = [(0, 0), *pads, (0, 0)] if layout == "NHWC" else [(0, 0), (0, 0), *pads]
        for stride, padding in itertools.product((1, 2), ("SAME", "VALID", explicit)):
            strides = [1, stride, stride, 1] if layout == "NHWC" else [1, 1, stride, stride]
            y = tf.nn.conv2d(x, normal(3, 2, 4, 2), strides, padding, layout)
            yield tf.nn.bias_add(y, normal(2), layout)
            if padding is not explicit or layout == "NHWC":
                yield tf.nn.max_pool2d(x, [3, 2], strides, padding, layout)
            yield tf.nn.depthwise_conv2d(x, normal(2, 3, 4, 2), strides, padding, layout)
            if padding is not explicit:
                yield tf.nn.avg_pool2d(x, [3, 2], strides, padding, layout)
        yield tf.nn.conv2d(x, normal(2, 2, 4, 2), 1, "SAME", layout, dilations=[2, 3])
        statistics = normal(4), normal(4), normal(4), normal(4) ** 2
        yield v1.nn.fused_batch_norm(x, *statistics, 0.01, layout, is_training=False)[0]
        yield v1.nn.fused_batch_norm(x, *statistics[:2], data_format=layout)[0]

    case("channels_last", lambda x: list(convolutions(x)), normal(2, 6, 5, 4), free=3)
    case("channels_first", lambda x: list(convolutions(x, "NCHW")), normal(1, 4, 5, 6), xla=True)

    def others(x):
        yield tf.nn.conv2d(x, normal(3, 3, 2, 6), 1, "SAME"), tf.nn.atrous_conv2d(x, normal(3, 3, 4, 2), 2, "SAME")
        yield tf.nn.lrn(x, 1, 2.0, 0.3, 0.75), tf.nn.lrn(x), tf.nn.conv1d(x[:, 0], normal(2, 4, 3), 2, "SAME")
        yield raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1, 2, 1, 1], padding="SAME")
        for padding, height, width in (("SAME", 6, 7), ("VALID", 8, 8)):
            yield tf.nn.conv2d_transpose(x, normal(3, 2, 2, 4), [tf.shape(x)[0], height, width, 2], 2, padding)
        cube = tf.stack([x, -x, x * x], 1)
        yield tf.nn.conv3d(cube, normal(2, 2, 2, 4, 2), [1, 2, 1, 2, 1], "SAME"), tf.nn.avg_pool3d(cube, 2, 1, "SAME")
        yield tf.nn.max_pool3d(cube, 2, 2, "VALID")
        for size, flags in itertools.product(([7, 6], [2, 3]), ((False, False), (True, False), (False, True))):
            yield each("ResizeBilinear ResizeNearestNeighbor", x[..., :1], size, *flags)

    case("other_windows", lambda x: list(others(x)), normal(1, 3, 4, 4))


def networks():
    def products(a, b):
        yield tf.matmul(a[0], b[0], True), tf.matmul(a, b, transpose_a=True), tf.matmul(a, a[0], adjoint_b=True)
        yield tf.einsum("bij,bik->kj", a, b)

    case("products", lambda *xs: list(products(*xs)), normal(2, 3, 4), normal(2, 3, 5))

    def cells(x):
        state = {"cs_prev": x[0], "h_prev": x[1], "w": normal(6, 12), "b": normal(12)}
        state |= {"wci": normal(3), "wcf": normal(3), "wco": normal(3)}
        yield raw.LSTMBlockCell(x=x[2], **state), raw.LSTMBlockCell(x=x[2], use_peephole=True, cell_clip=0.3, **state)
        yield raw.BlockLSTM(seq_len_max=3, x=x, **state)[6], raw.BlockLSTMV2(seq_len_max=4, x=x, **state)

    case("cells", lambda x: list(cells(x)), normal(4, 2, 3), free=0)
    ids = np.array([[3, 1, 4, 0], [1, 5, 9, 2]], np.int32)
    recurrent = [layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.GRU(3), layers.Dense(2)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), layers.Embedding(10, 4, mask_zero=True), *recurrent])
    case("lstm_in_frames", model, ids, free=2)
    case("lstm_in_functions", model, ids, lower=False)
    text = keras.Input((None,), dtype="int32")
    h = layers.Embedding(10, 8, mask_zero=True)(text)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 4)(h, h))
    case("transformer", keras.Model(text, layers.Dense(8, activation="gelu")(h)), ids, free=2)

    def branches(x):
        square = tf.function(lambda v: (v * v, v + 1), jit_compile=True)

        def inner():
            return tf.cond(tf.shape(x)[0] > 5, lambda: x * 2, lambda: tf.ones([4, 3]))

        def count_up(i, total, items):
            return i + 1, tf.cond(i % 2 == 0, lambda: total + x[0], lambda: total * 2), items.write(i, total)

        items = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        _, total, items = tf.while_loop(lambda i, total, _: total[0] < 30, count_up, [0, x[1], items])
        yield total, items.stack(), square(x)[1]
        yield [tf.cond(tf.reduce_sum(x) * sign > 0, inner, lambda: x[:1] - 1) for sign in (1, -1)]

    for lower, form in ((True, "frames"), (False, "functions")):
        case(f"branches_in_{form}", lambda x: list(branches(x)), np.abs(normal(2, 3)), lower=lower)

    def selections(boxes, scores):
        yield tf.math.top_k(boxes, 2), tf.argsort(scores), tf.where(boxes > 0), tf.boolean_mask(boxes, scores > 0)
        yield tf.image.non_max_suppression(boxes, scores, 5, 0.1, -1.0), tf.zeros([tf.argmax(scores), 2])

    case("selections", lambda *xs: list(selections(*xs)), normal(9, 4), normal(9))


def version_one():
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, w, value = v1.placeholder(tf.float32, [None, 3, 2], "x"), normal(2, 2), normal(2, 3, 2)
        y = tf.cond(v1.placeholder_with_default(False, [], "training"), lambda: x * 2, lambda: x + 1)
        y = tf.scan(lambda state, row: tf.tanh(state @ w + row), tf.transpose(y, [1, 0, 2]))
        y = tf.identity(tf.map_fn(lambda rows: tf.scan(tf.add, tf.transpose(rows)), y), "y")
        record("version_one", graph.as_graph_def(), {"x": value}, {"y": session.run(y, {x: value})})


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for group in (elementwise, shapes, windows, networks, version_one):
        group()
    path = Path(__file__).parents[1] / "tests/frontends/tensorflow/tensorflow_cases.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name, (graph, arrays) in CASES.items():
            np.savez(stored := io.BytesIO(), **arrays)
            for suffix, data in ((".pb", graph), (".npz", stored.getvalue())):
                archive.writestr(zipfile.ZipInfo(name + suffix), data, zipfile.ZIP_DEFLATED)
