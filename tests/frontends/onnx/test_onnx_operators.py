"""Operators against ONNX Runtime, where ONNX's node tests do not reach: symbolic shapes, old opsets, odd geometry."""

import itertools

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from einfuse._frontends.onnx import load
from einfuse._tensor.interpreter import interpret


def parse(signature, body, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {signature} {{ {body} }}')


def feeds_for(model, sizes):
    rng, feeds = np.random.default_rng(0), {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[info.name] = np.asarray(rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 9, shape), dtype)
    return feeds


def check(inputs, body, *all_sizes, opset=18, output="float[] y"):
    """Imported once with symbolic shapes, and again pinned to each of `all_sizes`, it must match ONNX Runtime."""
    model = parse(f"({inputs}) => ({output})", body, opset)
    onnxruntime.set_default_logger_severity(4)  # under Wine it crashes when it warns, as it does of RoiAlign
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session, symbolic = onnxruntime.InferenceSession(model.SerializeToString(), options), load(model)
    for sizes in all_sizes or [{}]:
        feeds = feeds_for(model, sizes)
        for program in (symbolic, load(model, {name: feed.shape for name, feed in feeds.items()})):
            for actual, expected in zip(interpret(program, feeds).values(), session.run(None, feeds), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True, err_msg=str(sizes))


def sweep(**values):
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice(step):
    bounds = [0, 1, 3, -1, -4, 2**63 - 2, -(2**63)]
    for start, end in itertools.product(bounds, bounds):
        body = f"{ints('s', start)} {ints('e', end)} {ints('a', 0)} {ints('t', step)} y = Slice(x, s, e, a, t)"
        check("float[n] x", body, *sweep(n=[0, 1, 3, 6]))


def test_slice_by_a_negated_size():
    body = f"k = Shape(z) s = Neg(k) {ints('e', 2**31 - 1)} y = Slice(x, s, e)"
    check("float[n] x, float[m] z", body, *sweep(n=[0, 1, 4], m=[0, 1, 4, 6]))


def test_broadcast_of_unrelated_sizes():
    triples = [t for t in sweep(a=[0, 1, 3], b=[0, 1, 3], c=[0, 1, 3]) if not {0, 3} <= set(t.values())]
    check("float[a] p, float[b] q, float[c] r", "s = Add(p, q) t = Mul(s, r) y = Sub(t, p)", *triples)


def test_broadcast_of_a_first_column():
    body = f"{ints('s', 0)} {ints('e', 1)} first = Slice(x, s, e) y = Sub(x, first)"
    check("float[n] x", body, *sweep(n=[0, 1, 2, 5]))


def test_matmul_broadcasts_its_batch():
    sizes = [{"a": a, "b": b, "k": 2, "j": 2} for a, b in [(1, 3), (3, 1), (3, 3)]]
    check("float[a,4,k] p, float[b,j,3] q", "y = MatMul(p, q)", *sizes)


@pytest.mark.parametrize("shape", [(-1,), (0, -1), (-1, 3), (0, 2, -1), (2, -1, 3), (-1, 2, 0)])
def test_reshape(shape):
    check("float[m,n,6] x", f"{ints('s', *shape)} y = Reshape(x, s)", *sweep(m=[1, 3], n=[2, 4]))


def test_sizes_computed_in_floats_and_int32():
    body = """dims = Shape(x) narrow = Cast<to=6>(dims) real = Cast<to=1>(narrow) k = Constant<value_float=1.5>()
        scaled = Mul(real, k) whole = Floor(scaled) sizes = Cast<to=7>(whole) y = ConstantOfShape(sizes)"""
    check("float[m,n] x", body, *sweep(m=[1, 3], n=[0, 4, 7]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [(2, 1), (0, 2), (-1, 2), (1, -2)])
def test_pad(mode, pads):
    check("float[n] x", f'{ints("p", *pads)} y = Pad<mode="{mode}">(x, p)', *sweep(n=[4, 7]), opset=19)


WINDOWS = [
    "strides=[2], pads=[1,2]",
    "strides=[3], pads=[0,1], dilations=[2]",
    'strides=[2], auto_pad="SAME_UPPER"',
    'strides=[3], auto_pad="SAME_LOWER"',
    'strides=[2], auto_pad="VALID"',
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_conv(window, groups):
    inputs = f"float[b,4,n] x, float[8,{4 // groups},3] w, float[8] bias"
    check(inputs, f"y = Conv<group={groups}, {window}>(x, w, bias)", *sweep(b=[0, 2], n=[5, 6, 7]))


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("ceil", [0, 1])
@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<p=3,"])
def test_pool(pool, ceil, window):
    body = f"y = {pool} kernel_shape=[3], ceil_mode={ceil}, {window}>(x)"
    check("float[1,2,n] x", body, *sweep(n=[5, 6, 7, 8]), opset=22)


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<"])
def test_a_wide_pool_goes_one_axis_at_a_time(pool):
    body = f"y = {pool} kernel_shape=[13,9], strides=[2,1], dilations=[1,2], pads=[6,3,5,4], ceil_mode=1>(x)"
    check("float[2,3,h,w] x", body, *sweep(h=[4, 21], w=[12, 35]), opset=22)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices(order):
    body = f"y, places = MaxPool<kernel_shape=[2,3], strides=[2,1], pads=[1,0,0,2], storage_order={order}>(x)"
    check("float[2,2,h,w] x", body, *sweep(h=[3, 4], w=[5]), output="float[] y, int64[] places")


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("dilation", [1, 2, 3])
def test_conv_transpose(size, stride, dilation):
    for before, after, extra in [(0, 0, 0), (1, 0, stride - 1), (2, 1, 0)]:
        window = f"strides=[{stride},2], dilations=[{dilation},1], pads=[{before},1,{after},0]"
        body = f"y = ConvTranspose<group=2, {window}, output_padding=[{extra},0]>(x, w, b)"
        check(f"float[1,4,n,2] x, float[4,3,{size},3] w, float[6] b", body, *sweep(n=[4, 5]))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_conv_transpose_to_same(mode):
    body = f'y = ConvTranspose<strides=[2], auto_pad="{mode}">(x, w)'
    check("float[1,2,n] x, float[2,3,5] w", body, *sweep(n=[1, 4]))


TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = ['mode="nearest"', 'mode="nearest", nearest_mode="floor"', 'mode="linear"', 'mode="cubic"']


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kernel", FILTERS)
def test_resize(kernel, transform):
    resize = f'y = Resize<{kernel}, coordinate_transformation_mode="{transform}">'
    by_scales = f'scales = Constant<value = float[4] {{1, 1, 0.75, 2}}>() {resize}(x, "", scales)'
    check("float[1,2,h,w] x", by_scales, *sweep(h=[4, 7], w=[1, 5]), opset=19)
    by_sizes = f'sizes = Shape(like) {resize}(x, "", "", sizes)'
    check("float[1,2,h,3] x, float[1,2,m,8] like", by_sizes, *sweep(h=[4, 9], m=[1, 4, 16]), opset=19)


def test_resize_with_antialiasing():
    body = 'sizes = Shape(like) y = Resize<mode="linear", antialias=1>(x, "", "", sizes)'
    check("float[1,2,h,8] x, float[1,2,m,4] like", body, *sweep(h=[9, 16], m=[2, 4]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resize_and_upsample(mode):
    scales = "s = Constant<value = float[4] {1, 1, 0.7, 2.5}>()"
    check("float[1,1,h,3] x", f'{scales} y = Resize<mode="{mode}">(x, s)', *sweep(h=[4, 10]), opset=10)
    check("float[1,1,h,3] x", f'y = Upsample<mode="{mode}", scales=[1.0, 1.0, 2.0, 1.5]>(x)', {"h": 3}, opset=7)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample(mode, outside, aligned):
    body = f'y = GridSample<mode="{mode}", padding_mode="{outside}", align_corners={aligned}>(x, grid)'
    check("float[2,2,h,4] x, float[2,m,5,2] grid", body, {"h": 3, "m": 6}, opset=20)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(mode, samples):
    body = f"""boxes = Constant<value = float[2,4] {{0.5, 1, 3, 4.5, -3, 2, 9, 3}}>() {ints("images", 1, 0)}
        y = RoiAlign<mode="{mode}", output_height=2, output_width=3, sampling_ratio={samples}>(x, boxes, images)"""
    check("float[2,2,h,5] x", body, {"h": 6})


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative_sum(exclusive, reverse):
    body = f"axis = Constant<value_int=0>() y = CumSum<exclusive={exclusive}, reverse={reverse}>(x, axis)"
    check("int64[n,2] x", body, *sweep(n=[0, 1, 16, 33, 700]), output="int64[] y")


def test_cumulative_sum_through_every_level():
    check("int64[n] x", "axis = Constant<value_int=0>() y = CumSum(x, axis)", {"n": 140_001}, output="int64[] y")


@pytest.mark.parametrize(
    ("equation", "inputs"),
    [
        ("bij,bjk,bkl->bli", "float[n,2,3] a, float[n,3,4] b, float[n,4,2] c"),
        ("...ij,...j,k", "float[n,1,2,3] a, float[1,4,3] b, float[2] c"),
        ("iij,jk,k->i", "float[n,n,2] a, float[2,3] b, float[3] c"),
    ],
)
def test_einsum(equation, inputs):
    check(inputs, f'y = Einsum<equation="{equation}">(a, b, c)', *sweep(n=[1, 3]))


def test_attention_with_a_cache():
    inputs = "float[b,4,s,8] q, float[b,2,s,8] k, float[b,2,s,8] v, float[b,2,p,8] old_k, float[b,2,p,8] old_v"
    body = 'y, new_k, new_v = Attention<is_causal=1>(q, k, v, "", old_k, old_v)'
    check(
        inputs, body, *sweep(b=[1, 2], s=[1, 3], p=[0, 2]), opset=23, output="float[] y, float[] new_k, float[] new_v"
    )


def test_attention_with_a_mask():
    inputs = "float[b,s,8] q, float[b,t,8] k, float[b,t,8] v, float[b,1,s,t] mask"
    body = "y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, mask)"
    check(inputs, body, *sweep(b=[1, 2], s=[1, 3], t=[1, 4]), opset=23)


def test_rotary_embedding():
    inputs = "float[b,2,s,8] x, float[9,4] c, float[9,4] d, int64[b,s] places"
    check(inputs, "y = RotaryEmbedding(x, c, d, places)", *sweep(b=[1, 2], s=[1, 3]), opset=23)


def test_integer_matmul_after_dynamic_quantization():
    body = """q, scale, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, zero, w_zero)
        real = Cast<to=1>(sums) y = Mul(real, scale)"""
    check("float[b,n,5] x, int8[5,3] w, int8[3] w_zero", body, *sweep(b=[1, 2], n=[4]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=0>(x)"),
        (11, "y = Hardmax(x)"),
        (7, "y = Clip<min=-0.5>(x)"),
        (7, "y = Pad<pads=[0,1,0,0,0,2], value=3.0>(x)"),
        (7, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
        (7, "u = Unsqueeze<axes=[0,2]>(x) y = Squeeze<axes=[0]>(u)"),
        (7, "y, z = Split<axis=2, split=[1,3]>(x)"),
        (7, "y = Dropout(x)"),
        (7, "y = GlobalLpPool(x)"),
        (11, "y = ReduceSum<axes=[-1], keepdims=0>(x)"),
        (13, "y = ReduceL2<axes=[0,1]>(x)"),
        (13, "y = Flatten<axis=-1>(x)"),
        (18, "s = Constant<value = float[1] {2}>() y = GroupNormalization<num_groups=1>(x, s, s)"),
    ],
)
def test_old_meanings(opset, body):
    check("float[n,3,4] x", body, {"n": 2}, opset=opset)
