"""Products are ordered by cost, however they are written, and keep NumPy's values."""

import numpy as np
import pytest
from support import EFFORT, assert_close, onnx_model

import einfuse
from einfuse import ops
from einfuse._api.sources import open_source
from einfuse._build.passes import rewrite
from einfuse._build.settings import Settings
from einfuse._target.cpu import AVX2
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import TYPICAL_SIZE, estimate, points


def rewritten(source):
    return rewrite(open_source(source).load({}, {}), Settings(AVX2, 1))


def terms(program):
    return sum(estimate(points(x)) for x in program.tensors if isinstance(x, Stage) and x.reducer)


def written(text, dtype="float32", **shapes):
    return ops.einstein(text, **{name: ops.input(name, shape, dtype) for name, shape in shapes.items()})


def test_a_four_index_transform_takes_four_products():
    y = written("y[P, Q, R, S] +=! c[I, P] * c[J, Q] * c[K, R] * c[L, S] * t[I, J, K, L]", c=[32, 32], t=[32] * 4)
    assert terms(rewritten(y)) == 4 * 32**5
    rng = np.random.default_rng(0)
    c, t = rng.standard_normal((32, 32), np.float32), rng.standard_normal((32,) * 4, np.float32)
    wanted = np.einsum("ip,jq,kr,ls,ijkl->pqrs", c, c, c, c, t, optimize=True)
    assert_close({"y": einfuse.compile(y)(c, t)}, {"y": wanted})


@pytest.mark.parametrize("n", [256, "n"])
def test_a_chain_that_ends_in_a_vector_starts_there(n):
    a, b, v = ops.input("a", [n, n]), ops.input("b", [n, n]), ops.input("v", [n])
    assert terms(rewritten(a @ b @ v)) == 2 * (256 if n == 256 else TYPICAL_SIZE) ** 2


def test_a_spelt_out_order_stays_for_a_small_gain_or_a_shared_link():
    a, b, c, v = (
        ops.input(name, shape) for name, shape in zip("abcv", [(256, 256), (256, 256), (256, 96), (256,)], strict=True)
    )
    assert terms(rewritten(a @ b @ c)) == 256**3 + 256**2 * 96
    assert terms(rewritten([link := a @ b, link @ v])) == 256**3 + 256**2


def test_einsum_takes_the_cheapest_path():
    graph = """(float[200,200] a, float[200,200] b, float[200,70] c) => (float[200,70] y) {
        y = Einsum<equation="ij,jk,kl->il">(a, b, c) }"""
    assert terms(rewritten(onnx_model(graph))) == 2 * 200 * 200 * 70


@pytest.mark.parametrize("seed", range(40 * EFFORT))
def test_random_products_of_integers_are_exact(seed):
    rng = np.random.default_rng(seed)
    extents = dict(zip("IJKLM", rng.choice([1, 3, 17, 24], 5).tolist(), strict=True))
    operands = [list(rng.choice(list(extents), rng.integers(1, 4), replace=False)) for _ in range(rng.integers(3, 6))]
    used = sorted({label for labels in operands for label in labels})
    result = list(rng.choice(used, rng.integers(1, min(len(used), 2) + 1), replace=False))
    feeds = {f"x{n}": rng.integers(-9, 9, [extents[x] for x in labels], np.int32) for n, labels in enumerate(operands)}
    product = " * ".join(f"{name}[{', '.join(labels)}]" for name, labels in zip(feeds, operands, strict=True))
    y = written(f"y[{', '.join(result)}] +=! {product}", "int32", **{name: x.shape for name, x in feeds.items()})
    wanted = np.einsum(f"{','.join(map(''.join, operands))}->{''.join(result)}", *feeds.values(), optimize=True)
    np.testing.assert_array_equal(*interpret(rewritten(y), feeds).values(), wanted)
