"""Every matrix unit at every tail: natively where the host has it, under QEMU, and through its definition."""

import random
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import EFFORT, onnx_model
from support.guard_pages import run_fenced
from support.targets import compile_for, legalised, ways_to_run

import einfuse
from einfuse import ops
from einfuse._backends.registry import backend_for
from einfuse._base.precision import Precision
from einfuse._target.cpu import NAMED
from einfuse._target.host import lacking

RNG = np.random.default_rng(0)
BF16 = ml_dtypes.bfloat16
AMX = NAMED["sapphirerapids"]
WITH_UNITS = [
    *ways_to_run("sapphirerapids", "znver4", "neoverse-v2"),
    pytest.param(legalised(NAMED["neoverse-v2"]), id="mmla"),
]


def whole(*shape, dtype=np.float32):
    """Bytes take their whole range. Sums of the others are exact in float32."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else (-4, 4)
    return RNG.integers(low, high + 1, shape).astype(dtype)


def product(a, b, total):
    return ops.einstein(f"y[I, J] +=! a[I, K].cast(`{total}`) * b[K, J].cast(`{total}`)", a=a, b=b)


def units_in(module):
    return {unit for code in module._executable.program.codes for unit in code.units}


def best_unit(target, dtype):
    return next(
        unit.name for unit in sorted(target.units, key=lambda x: -x.rows * x.depth) if unit.total.value == dtype
    )


def runs(run, feeds):
    yield run(feeds)
    if not lacking(run.module._executable.program.target):
        yield run_fenced(run.module, feeds, at_end=True)


@pytest.mark.parametrize("target", WITH_UNITS)
@pytest.mark.parametrize(("left", "right", "total"), [(BF16, BF16, "float32"), (np.uint8, np.int8, "int32")])
def test_pinned_products_with_tails(target, left, right, total):
    rng, feeds, outputs, expected = random.Random(0), {}, {}, {}
    shapes = [(64, 128, 64), (33, 130, 49), (47, 201, 33)]
    shapes += [(rng.randint(1, 70), rng.randint(2, 300), rng.randint(1, 70)) for _ in range(8 * (EFFORT - 1))]
    for number, (rows, depth, columns) in enumerate(shapes):
        a, b = feeds.setdefault(f"a{number}", whole(rows, depth, dtype=left)), whole(depth, columns, dtype=right)
        weights = ops.input(f"b{number}", b.shape, b.dtype.name) if number % 3 == 2 else ops.constant(b)
        feeds |= {f"b{number}": b} if number % 3 == 2 else {}
        outputs[f"y{number}"] = product(ops.input(f"a{number}", a.shape, a.dtype.name), weights, total)
        expected[f"y{number}"] = a.astype(float) @ b.astype(float)
    run = compile_for(target, outputs)
    assert best_unit(target, total) in units_in(run.module)
    for results in runs(run, feeds):
        np.testing.assert_equal(results, expected)


@pytest.mark.parametrize("target", WITH_UNITS)
@pytest.mark.parametrize(("left", "right", "total"), [(BF16, BF16, "float32"), (np.int8, np.int8, "int32")])
def test_every_number_of_rows(target, left, right, total):
    b = whole(200, 41, dtype=right)
    run = compile_for(target, {"y": product(ops.input("a", ["n", 200], np.dtype(left).name), ops.constant(b), total)})
    assert best_unit(target, total) in units_in(run.module)
    for rows in (1, 2, 7, 9, 22) if lacking(target) else range(70):
        for results in runs(run, {"a": (a := whole(rows, 200, dtype=left))}):
            np.testing.assert_array_equal(results["y"], a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    ("target", "dtype", "total", "unit"),
    [(*way.values, np.int8, "int32", "avx-vnni") for way in ways_to_run("alderlake")]
    + [(*way.values, BF16, "float32", "bfdot") for way in ways_to_run("neoverse-v2")],
)
def test_the_other_units_of_one_row(target, dtype, total, unit):
    target = replace(target, units=tuple(x for x in target.units if x.rows == 1))
    a, b = whole(13, 131, dtype=dtype), whole(131, 43, dtype=dtype)
    run = compile_for(target, {"y": product(ops.input("a", a.shape, a.dtype.name), ops.constant(b), total)})
    assert unit in units_in(run.module)
    np.testing.assert_array_equal(run({"a": a})["y"], a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("target", ways_to_run("sapphirerapids"))
def test_every_depth_and_number_of_columns(target):
    a, b = ops.input("a", [35, "k"], "bfloat16"), ops.input("b", ["k", "n"], "bfloat16")
    run = compile_for(target, {"y": product(a, b, "float32")})
    assert "amx-bf16" in units_in(run.module)
    for depth in range(70):
        feeds = {"a": whole(35, depth, dtype=BF16), "b": whole(depth, depth * 7 % 67, dtype=BF16)}
        for results in runs(run, feeds):
            np.testing.assert_array_equal(results["y"], feeds["a"].astype(float) @ feeds["b"].astype(float))
    tenths = {"a": np.full((35, 400_001), 0.1, BF16), "b": np.full((400_001, 3), 0.3, BF16)}
    np.testing.assert_allclose(run(tenths)["y"], 400_001 * float(BF16(0.1)) * float(BF16(0.3)), rtol=1e-5)


@pytest.mark.parametrize("target", WITH_UNITS)
def test_convolutions_and_both_products_of_attention(target):
    model = onnx_model(
        """(float[1,32,9,19] x, float[2,n,32] q, float[2,n,32] v) => (float[?,?,?,?] y, float[?,?,?] z) {
            c = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w) y = Relu(c)
            k = Transpose<perm=[0,2,1]>(v) s = MatMul(q, k) p = Softmax(s) z = MatMul(p, v) }""",
        w=whole(40, 32, 3, 3) / 3,
    )
    run, exact = compile_for(target, model, precision=Precision.MEDIUM), einfuse.compile(model)
    if target.units == AMX.units:
        assert "".join(code.schedule for code in run.module._executable.program.codes).count("tensorize(amx-bf16)") >= 3
    for length in (37,) if lacking(target) else (1, 37, 64, 1031):
        feeds = {name: whole(2, length, 32) / 4 for name in "qv"} | {"x": whole(1, 32, 9, 19)}
        for name, result in run(feeds).items():
            wanted = exact.run(feeds)[name]
            np.testing.assert_allclose(result, wanted, atol=6e-3 * np.abs(wanted).max(), err_msg=f"{name} at {length}")


@pytest.mark.parametrize(("precision", "products", "loads"), [("medium", 4, 4), ("high", 12, 8)])
def test_the_hot_loop_for_amx_only_loads_multiplies_and_prefetches(precision, products, loads):
    y = ops.tanh(ops.input("x", [128, 768]) @ ops.constant(RNG.standard_normal((768, 3072), np.float32)))
    module = compile_for(AMX, y, precision=Precision.of(precision), runs=False)
    (text,) = [text for x in module.kernels if "tdpbf16ps" in (text := backend_for(AMX).assembly(x.source))]
    loops = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", text, re.MULTILINE)]
    (hot,) = [[line.split()[0] for line in loop.splitlines()] for loop in loops if "tdpbf16ps" in loop]
    assert hot.count("tdpbf16ps") == products and sum(x.startswith("tileload") for x in hot) == loads
    assert "prefetcht1" in hot and not [x for x in hot if x.startswith(("v", "tilestore", "call"))]
    assert len(hot) <= 12 * products
    assert text.count("ldtilecfg") == text.count("tilerelease") == 1 and text.count("tilestored") == 4


def test_a_module_asks_only_for_the_units_that_it_uses():
    def features(dtype):
        y = product(ops.input("a", [64, 256], dtype), ops.input("b", [256, 64], dtype), "float32")
        return set(compile_for(AMX, y, runs=False)._executable.program.target.features) - set(
            NAMED["x86-64-v4"].features
        )

    assert not features("float32") and features("bfloat16") == {"avx512bf16", "amx-tile", "amx-bf16"}


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("sapphirerapids", "int8", "tdpbusd"),
        ("znver4", "bfloat16", "vdpbf16ps"),
        ("alderlake", "int8", "vpdpbusd"),
        ("neoverse-v2", "int8", "smmla"),
        ("neoverse-v2", "bfloat16", "bfmmla"),
    ],
)
def test_code_for_a_unit_has_its_instruction_and_calls_nothing(name, dtype, instruction):
    a, b = ops.input("a", ["n", 200], dtype), ops.input("b", [200, 70], dtype)
    module = compile_for(NAMED[name], product(a, b, "int32" if dtype == "int8" else "float32"), runs=False)
    used = set(re.findall(r"\w+", "".join(backend_for(NAMED[name]).assembly(x.source) for x in module.kernels)))
    assert instruction in used and not used & {"callq", "bl"}
