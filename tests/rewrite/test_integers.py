"""Products of bytes use the target's dot product and are exact; narrow weights stay narrow."""

import contextlib
import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import TARGETS, assert_close, assert_same, compile_scheduled, guarded_runs, onnx_model, onnx_runtime
from support.targets import compile_for, legalised

import einfuse
from einfuse import ops
from einfuse._api.sources import open_source
from einfuse._backends.cpu.schedule.choose import default_schedules
from einfuse._base.machine_code import assembly
from einfuse._build.passes import rewrite
from einfuse._build.settings import Settings
from einfuse._build.tuning import Tuning
from einfuse._frontends.onnx import load
from einfuse._target.cpu import NAMED
from einfuse._target.host import host_target
from einfuse._target.units import PMADDWD, vector_unit
from einfuse._tensor.interpreter import interpret

DOTS = ("dot_int16", "dot_uint8", "dot_int8")
TYPES = list(itertools.product(("uint8", "int8"), repeat=2))


def extreme(rng, shape, dtype):
    """Mostly the ends of the range, at which a saturating sum would be wrong."""
    limits = np.iinfo(dtype)
    return np.where(
        rng.random(shape) < 0.7, rng.choice([limits.min, limits.max], shape), rng.integers(0, 99, shape)
    ).astype(dtype)


def matmul(rng, types, depth, has_zeros=True, is_constant=True):
    weights, zeros = extreme(rng, (depth, 37), types[1]), extreme(rng, (37,), types[1]) * has_zeros
    feeds = {"x": extreme(rng, (2, 13, depth), types[0]), "xz": extreme(rng, (), types[0])}
    feeds |= {} if is_constant else {"w": weights}
    fed = "" if is_constant else f", {types[1]}[{depth},37] w"
    graph = (
        f"({types[0]}[b,m,{depth}] x, {types[0]} xz{fed}) => (int32[b,m,37] y) {{ y = MatMulInteger(x, w, xz, wz) }}"
    )
    wanted = (feeds["x"].astype(np.int32) - feeds["xz"]) @ (weights.astype(np.int32) - zeros)
    return onnx_model(graph, wz=zeros, **({"w": weights} if is_constant else {})), feeds, {"y": wanted}


def convolution(rng, types, channels, groups=1):
    graph = f"""({types[0]}[1,{channels},9,11] x) => (int32[1,20,5,6] y) {{
        y = ConvInteger<pads=[1,1,1,1], strides=[2,2], group={groups}>(x, w, xz, wz) }}"""
    zeros = {"xz": extreme(rng, (), types[0]), "wz": extreme(rng, (), types[1])}
    model = onnx_model(graph, w=extreme(rng, (20, channels // groups, 3, 3), types[1]), **zeros)
    feeds = {"x": extreme(rng, (1, channels, 9, 11), types[0])}
    return model, feeds, {"y": ReferenceEvaluator(model).run(None, feeds)[0]}


def cases(types):
    rng = np.random.default_rng(0)
    yield from (
        matmul(rng, types, 64, has_zeros=False),
        matmul(rng, types, 67),
        matmul(rng, types, 6, is_constant=False),
    )
    yield from (convolution(rng, types, 3), convolution(rng, types, 16), convolution(rng, types, 10, groups=2))


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_integer_operators_are_exact(types, target):
    for model, feeds, wanted in cases(types):
        for actual in guarded_runs(einfuse.compile(model, target=target).run, feeds):
            assert_same(actual, wanted)


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("dot", DOTS)
def test_every_form_of_dot_product_is_exact(types, dot):
    """Where the host lacks the instruction, its definition is compiled."""
    target = replace(host_target(), units=(vector_unit((), dot),))
    for model, feeds, wanted in cases(types):
        program = rewrite(load(model), Settings(target, 1))
        assert dot in repr(program)
        assert_same(interpret(program, feeds), wanted)
        run = compile_scheduled(
            program, lambda kernel: default_schedules(kernel, target, 1)[0].steps, threads=1, rewrite=False
        )
        assert_same(run(feeds), wanted)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("znver3", "vpmaddwd"),
        ("skylake-avx512", "vpmaddwd"),
        ("alderlake", "vpdpbusd"),
        ("znver4", "vpdpbusd"),
        ("neoverse-n1", "sdot"),
    ],
)
def test_each_target_gets_its_instruction(name, instruction):
    model, _, _ = matmul(np.random.default_rng(0), ("uint8", "int8"), 64)
    sources = [kernel.source for kernel in einfuse.compile(model, {"x": (1, 48, 64)}, f"cpu:{name}").kernels]
    assert any(instruction in assembly(source, NAMED[name].triple, NAMED[name].cpu) for source in sources)


def quantized_network(tmp_path, how, **options):
    from onnxruntime import quantization

    rng = np.random.default_rng(0)
    shapes = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 16, 1, 1), "w3": (16 * 64, 24)}
    weights = {
        name: rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape) / 16) ** 0.5
        for name, shape in shapes.items()
    }
    graph = """(float[2,3,8,8] x) => (float[2,24] y) { c = Conv<pads=[1,1,1,1]>(x, w1, b1) r = Relu(c) d = Conv(r, w2)
        s = Add(d, r) f = Flatten(s) y = MatMul(f, w3) }"""
    feeds = [{"x": rng.standard_normal((2, 3, 8, 8), np.float32)} for _ in range(3)]
    left, model = iter(feeds), onnx_model(graph, **weights)
    reader = type("Reader", (), {"get_next": lambda _: next(left, None)})()
    onnx.save(model, tmp_path / "float.onnx")
    with contextlib.chdir(tmp_path):  # on Windows, onnx's shape inference cannot write to a path with accents
        getattr(quantization, how)("float.onnx", "int8.onnx", *[reader] * ("static" in how), **options)
    return model, onnx.load(tmp_path / "int8.onnx"), feeds[0]


@pytest.mark.parametrize(
    ("how", "per_channel"), [("quantize_static", True), ("quantize_static", False), ("quantize_dynamic", False)]
)
def test_what_onnx_runtime_quantizes_becomes_integer_kernels(tmp_path, how, per_channel):
    exact, model, feeds = quantized_network(tmp_path, how, per_channel=per_channel)
    module = einfuse.compile(model, target="cpu")
    if dot := host_target().dot:
        assert sum(dot in module._executable.program.codes[x._call.code].stages for x in module.kernels) == 3
    wanted, theirs = (
        onnx_runtime(exact)(feeds)["y"],
        ReferenceEvaluator(onnx.version_converter.convert_version(model, 21)).run(None, feeds)[0],
    )
    ours = module.run(feeds)["y"]
    assert np.linalg.norm(ours - theirs) < 0.2 * np.linalg.norm(theirs - wanted)


def weight_bytes(module):
    return module._executable.weights.size


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, 23])
def test_half_weights_stay_half(dtype, rows):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((rows, 128), np.float32), rng.standard_normal((128, 192)).astype(dtype)
    module = einfuse.compile(ops.input("x", ["n", 128]) @ ops.constant(w).astype("float32"))
    assert_close({"y": module(x)}, {"y": x @ w.astype(np.float32)})
    assert weight_bytes(module) == w.nbytes == weight_bytes(einfuse.compile(ops.input("x", ["n", 128], dtype) @ w))


@pytest.mark.parametrize(
    ("dtype", "block"), [(np.int8, 0), (np.uint8, 32), (ml_dtypes.int4, 32), (ml_dtypes.uint4, 16)]
)
def test_dequantized_weights_stay_narrow(dtype, block):
    rng, shape = np.random.default_rng(0), (128 // block, 192) if block else (192,)
    steps, zeros, scales = rng.integers(0, 8, (128, 192)), rng.integers(0, 8, shape), rng.random(shape, np.float32)
    steps -= 8 * np.dtype(dtype).name.startswith("int") * (rng.random(steps.shape) < 0.5)
    graph = f"""(float[n,128] x) => (float[n,192] y) {{
        w = DequantizeLinear<axis={int(not block)}, block_size={block}>(q, s, z) y = MatMul(x, w) }}"""
    model, x = (
        onnx_model(graph, q=steps.astype(dtype), z=zeros.astype(dtype), s=scales),
        rng.standard_normal((7, 128), np.float32),
    )
    model.opset_import[0].version = 21
    module, (zeros, scales) = einfuse.compile(model), (np.repeat(x, block, 0) if block else x for x in (zeros, scales))
    assert_close({"y": module(x)}, {"y": np.float32(x @ ((steps - zeros) * scales))})
    assert weight_bytes(module) < steps.size * (1 if "4" in np.dtype(dtype).name else 1.3)


def window(rng, weights, attributes, shape):
    graph = f"""(uint8[n,{weights.shape[1]},{",".join(map(str, shape))}] x) => (int32[n,?{",?" * len(shape)}] y) {{
        y = ConvInteger<{attributes}>(x, w, xz) }}"""
    model = onnx_model(graph, w=weights, xz=extreme(rng, (), "uint8"))
    feeds = {"x": extreme(rng, (2, weights.shape[1], *shape), "uint8")}
    return model, feeds, {"y": ReferenceEvaluator(model).run(None, feeds)[0]}


def with_tiles(model, size):
    """The module with the Winograd tiles of this size, or None if they cannot be exact."""
    target, offered = replace(host_target(), units=(PMADDWD,)), []

    class Forced(Tuning):
        def decide(self, topic, stages, default, options):
            offered.extend(options)
            return size if size in options else 1

    program = rewrite(load(model), Settings(target, 1, tuning=Forced()))
    if size not in offered:
        return None
    return compile_scheduled(
        program, lambda kernel: default_schedules(kernel, target, 1)[0].steps, threads=1, rewrite=False
    )


@pytest.mark.parametrize(
    ("taps", "attributes", "shape", "size"),
    [
        *[((3, 3), "pads=[1,1,1,1]", (9, 11), size) for size in (2, 3, 4)],
        ((3, 3), "dilations=[2,2]", (13, 9), 4),
        ((3, 1), "pads=[1,0,1,0]", (7, 5), 4),
        ((5,), "pads=[2,2]", (43,), 2),
    ],
)
def test_winograd_on_integers_is_exact(taps, attributes, shape, size):
    rng = np.random.default_rng(0)
    model, feeds, wanted = window(rng, extreme(rng, (20, 14, *taps), "int8"), attributes, shape)
    assert_same(with_tiles(model, size)(feeds), wanted)


def test_winograd_is_offered_only_where_the_largest_sum_stays_exact():
    rng, fits = np.random.default_rng(0), 2**25 // (255 * 127 * 9) // 2 * 2
    weights = np.full((8, fits + 2, 3, 3), 127, np.int8)
    weights[1] = -127
    model, feeds, _ = window(rng, weights[:, :fits], "pads=[1,1,1,1]", (8, 8))
    feeds["x"][:] = 255 - 255 * (onnx.numpy_helper.to_array(model.graph.initializer[-1]) > 127)
    assert_same(with_tiles(model, 4)(feeds), {"y": ReferenceEvaluator(model).run(None, feeds)[0]})
    model, _, _ = window(rng, weights, "pads=[1,1,1,1]", (8, 8))
    assert with_tiles(model, 4) is None


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("name", ["znver3", "cascadelake"])
def test_products_of_bytes_in_einstein_text_get_the_dot_product(types, name):
    rng = np.random.default_rng(0)
    a, b = extreme(rng, (22, 9, 11), types[0]), extreme(rng, (37, 22, 3), types[1])
    text = (
        "y[F, H, W] +=! a[C, H, W + S - 1].cast(`int32`).when([W + S >= 1, W + S < 12], 0) * b[F, C, S].cast(`int32`)"
    )
    y = ops.einstein(text + " where W in 11", a=ops.input("a", a.shape, types[0]), b=ops.input("b", b.shape, types[1]))
    assert NAMED[name].dot in repr(rewrite(open_source(y).load({}, {}), Settings(NAMED[name], 1)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(np.int32(a), [(0, 0), (0, 0), (1, 1)]), 3, 2)
    run = compile_for(legalised(NAMED[name]), y)
    assert_same(run({"a": a, "b": b}), {"output0": np.einsum("chws,fcs->fhw", windows, np.int32(b))})
