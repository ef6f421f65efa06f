"""The error of a float sum does not grow with its length, under any schedule and on any target."""

import random

import numpy as np
import pytest
from support import EFFORT, compile_scheduled, onnx_model
from support.gpu_model import modelled
from support.random_schedules import RandomSchedules
from support.targets import EVERY_TARGET, compile_for

import einfuse
from einfuse import ops
from einfuse._base.dtypes import DType
from einfuse._expr.build import apply
from einfuse._expr.index import Size
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Annotate, Reorder, Split
from einfuse._tensor.ir import Input, Output, Program, Reducer, reduce

TENTH = float(np.float32(0.1))


def tenths(*shape):
    """Equal terms are the worst case: every addition rounds the same way."""
    return np.full(shape, 0.1, np.float32)


@pytest.mark.parametrize("target", EVERY_TARGET)
def test_sums_down_columns_along_rows_and_in_products(target):
    model = onnx_model(
        """(float[n,19] x, float[3,n] w) => (float[19] down, float[3] along, float[3,19] product) {
            down = ReduceSum<keepdims=0>(x, zero) along = ReduceSum<keepdims=0>(w, one) product = MatMul(w, x) }""",
        zero=np.array([0]),
        one=np.array([1]),
    )
    run = compile_for(target, model)
    for length in (0, 1, 255, 257, 1025, 200_003):
        results = run({"x": tenths(length, 19), "w": tenths(3, length)})
        for name, term in (("down", TENTH), ("along", TENTH), ("product", TENTH**2)):
            np.testing.assert_allclose(results[name], length * term, rtol=1e-5, err_msg=f"{name} of {length}")


@pytest.mark.parametrize("shape", [(2_000_000, 1), (1_000_000, 16), (20_000, 700), (1500, 1500, 3)])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_the_mean_of_a_flat_region(shape, is_pinned):
    axes = "ABC"[: len(shape)]
    x = ops.input("x", shape if is_pinned else list(axes.lower()))
    total = einfuse.compile(ops.einstein(f"y[{axes[-1]}] +=! x[{', '.join(axes)}]", x=x))(tenths(*shape))
    np.testing.assert_allclose(total / np.prod(shape[:-1]), TENTH, rtol=4e-6)


def test_a_long_product_with_weights_that_is_carried_across_blocks():
    y = einfuse.compile(ops.input("x", [100, 60_000]) @ ops.constant(tenths(60_000, 70)))(tenths(100, 60_000))
    np.testing.assert_allclose(y, 60_000 * TENTH**2, rtol=1e-5)


@pytest.mark.parametrize("seed", range(24 * EFFORT))
def test_any_schedule(seed):
    rng = random.Random(seed)
    outer, inner = rng.choice([(1, 60_000), (300, 211), (20_000, 3)])
    x = Input("x", [5, Size("n").index if seed % 2 else outer, inner], DType.FLOAT32)
    w = Input("w", [x.shape[1], inner, 3], DType.FLOAT32)

    def term(i, k):
        return apply("mul", x[(i[0], *k)], w[(*k, i[1])]) if seed % 4 < 2 else x[(i[0], *k)]

    y, schedules = reduce("y", [5, 3], x.shape[1:], Reducer.SUM, term), RandomSchedules(rng)
    run = compile_scheduled(Program((x, w), (Output("y", y.shape, y),)), schedules, rewrite=False)
    result = run({"x": tenths(5, outer, inner), "w": np.ones((outer, inner, 3), np.float32)})["y"]
    np.testing.assert_allclose(result, outer * inner * TENTH, rtol=1.5e-5, err_msg="\n".join(schedules.log))


def test_infinities_nan_and_one_huge_term_survive_the_blocks():
    x = np.ones((5000, 5), np.float32)
    x[7] = [np.inf, -np.inf, np.nan, 1e30, np.inf]
    x[4000, 4] = -np.inf
    total = einfuse.compile(ops.einstein("y[B] +=! x[A, B]", x=ops.input("x", x.shape)))(x)
    np.testing.assert_array_equal(total, np.float32([np.inf, -np.inf, np.nan, 1e30, np.nan]))


def test_a_product_on_a_gpu():
    y = ops.input("x", [32, 3000]) @ ops.input("w", [3000, 32])
    (result,) = modelled(y)({"x": tenths(32, 3000), "w": np.ones((3000, 32), np.float32)}).values()
    np.testing.assert_allclose(result, 3000 * TENTH, rtol=1e-5)


@pytest.mark.parametrize("vector", ["i1", "k0i"])
def test_a_short_last_tile_of_rows_is_carried_once(vector):
    """Its missing rows repeat the last one, whose terms must not count again."""
    x = Input("x", [Size("n").index, 128, 8], DType.FLOAT32)
    y = reduce("y", [x.shape[0], 8], [128], Reducer.SUM, lambda i, k: x[i[0], k[0], i[1]])

    def schedule(kernel):
        name, inner = kernel.stages[0].name, ("k0i", "i0i", "i1") if vector == "i1" else ("i1", "i0i", "k0i")
        yield from (Split(name, "k0", 32), Split(name, "i0", 8), Reorder(name, ("k0o", "i0o", *inner)))
        yield from (Annotate(name, "i0i", Kind.UNROLL), Annotate(name, vector, Kind.VECTOR))

    run = compile_scheduled(Program((x,), (Output("y", y.shape, y),)), schedule, rewrite=False)
    for rows in range(18):
        terms = np.random.default_rng(rows).integers(9, size=(rows, 128, 8)).astype(np.float32)
        np.testing.assert_array_equal(run({"x": terms})["y"], terms.sum(1))


def test_a_deep_product_with_symbolic_rows():
    w = np.random.default_rng(0).integers(-2, 3, (3072, 200)).astype(np.float32)
    module = einfuse.compile(ops.input("x", ["n", 3072]) @ ops.constant(w), threads=2)
    for rows in range(1, 18):
        x = np.random.default_rng(rows).integers(-2, 3, (rows, 3072)).astype(np.float32)
        np.testing.assert_array_equal(module(x), x @ w)
