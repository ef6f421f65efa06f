"""Sorting, selecting and determinants, compiled, against NumPy and ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, assert_same, guarded_runs, onnx_model, onnx_runtime

import einfuse

RNG = np.random.default_rng(0)


def values(dtype, *shape):
    """With many ties, and with the extremes of the type."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        special = np.array(
            [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0, ml_dtypes.finfo(dtype).smallest_subnormal], dtype
        )
    x = RNG.integers(-100, 100, shape).astype(dtype)
    return np.where(RNG.random(shape) < 0.02, RNG.choice(special, shape), x)


def best_places(x, count, largest):
    ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(float), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, 0, "stable")[:count]


@pytest.mark.parametrize(
    ("dtype", "length", "count", "largest"),
    [
        ("float32", "n", "k", True),
        ("float64", "n", "k", False),
        ("float32", 20_000, 7, False),
        ("float16", 100, 100, True),
        ("bfloat16", 5000, 1, True),
        ("uint32", 300, 290, True),
        ("int8", "n", 3, False),
        ("uint64", 9, 4, True),
        ("int64", 70_000, 5, True),
    ],
)
def test_top_k(dtype, length, count, largest):
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    graph = f"({name}[{length},2] x{', int64[1] k' * (count == 'k')}) => ({name}[?,2] y, int64[?,2] i)"
    model = onnx_model(f"{graph} {{ y, i = TopK<axis=0, largest={int(largest)}>(x, k) }}")
    model.opset_import[0].version = 24
    if count != "k":
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([count]), "k"))
    module = einfuse.compile(model)
    for n, k in [(3, 3), (17, 0), (64, 64), (1001, 5), (1001, 1001)] if length == "n" else [(length, count)]:
        x, k = values(dtype, n, 2), k if count == "k" else count
        for outputs in guarded_runs(module.run, {"x": x, "k": np.array([k])}):
            np.testing.assert_array_equal(outputs["i"], best_places(x, k, largest), strict=True)
            assert outputs["y"].tobytes() == np.take_along_axis(x, outputs["i"], 0).tobytes()
    if count == "k":
        with pytest.raises(einfuse.Error, match="cannot take 4 elements from an axis of 3"):
            module(values(dtype, 3, 2), [4])


def test_nonzero_and_compress():
    text = """(float[a,b,3] x, bool[m] keep) => (int64[3,?] places, float[a,?,3] kept) {
        places = NonZero(x) kept = Compress<axis=1>(x, keep) }"""
    module = einfuse.compile(onnx_model(text))
    for a, b, density in [(1, 1, 1), (2, 5, 0), (0, 4, 1), (3, 0, 1), (7, 400, 0.3), (300, 80, 0.9)]:
        x = np.where(RNG.random((a, b, 3)) < density, values("float32", a, b, 3), -0.0)
        x[np.abs(x) < 1e-38] = 0
        keep = RNG.random(max(b - 1, 0)) < density
        for outputs in guarded_runs(module.run, {"x": x, "keep": keep}):
            assert_same(outputs, {"places": np.array(np.nonzero(x)), "kept": np.compress(keep, x, 1)})


def test_nonzero_of_a_constant_is_known_when_compiling():
    text = """(float[4] x) => (float[?] y) <int32[4] mask = {0, 2, 0, 5}, int64[1] first = {0}> {
        places = NonZero(mask) flat = Squeeze(places, first) y = Gather(x, flat) }"""
    module = einfuse.compile(onnx_model(text))
    assert module([1, 2, 3, 4]).tolist() == [2, 4]
    assert module.workspace_bytes < 1024


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0, axis=1"])
def test_unique(attributes):
    rank = "?,?" if "axis" in attributes else "?"
    model = onnx_model(
        f"""(float[2,n] x) => (float[{rank}] y, int64[?] firsts, int64[?] inverse, int64[?] counts) {{
        y, firsts, inverse, counts = Unique<{attributes}>(x) }}"""
    )
    module, judge = einfuse.compile(model), onnx_runtime(model)
    for n in (1, 6, 700):
        feeds = {"x": RNG.integers(-9, 9, (2, n)).astype(np.float32)}
        for outputs in guarded_runs(module.run, feeds):
            assert_same(outputs, judge(feeds))
    assert [y.size for y in module(np.empty((2, 0), np.float32))] == [0] * 4


@pytest.mark.parametrize(("is_centred", "threshold"), [(0, ", least"), (1, "")])
def test_non_max_suppression(is_centred, threshold):
    model = onnx_model(
        f"""(float[b,n,4] boxes, float[b,c,n] scores, int64 most, float overlap, float least) => (int64[?,3] y) {{
        y = NonMaxSuppression<center_point_box={is_centred}>(boxes, scores, most, overlap{threshold}) }}"""
    )
    module, judge = einfuse.compile(model), onnx_runtime(model)
    for b, c, n, most, least in [
        (1, 1, 1, 5, 0),
        (2, 3, 300, 2**63 - 1, 0.5),
        (2, 2, 40, 3, 0.9),
        (1, 2, 9, 0, 0),
        (1, 2, 9, 4, 2),
        (1, 1, 0, 4, 0),
        (1, 2, 3000, 50, 0),
    ]:
        feeds = {
            "boxes": RNG.random((b, n, 4), np.float32),
            "scores": RNG.integers(0, 50, (b, c, n)).astype(np.float32) / 50,
        }
        if n > 1000:  # a few crowds, so that most boxes are dropped in sweeps
            feeds["boxes"] = np.float32([0, 0, 2, 2]) + feeds["boxes"] + 9 * RNG.integers(0, 20, (b, n, 1)).astype("f")
        feeds |= {"most": np.array(most), "overlap": np.array(0.3, np.float32), "least": np.array(least, np.float32)}
        for outputs in guarded_runs(module.run, feeds):
            assert_same(outputs, judge(feeds))


def test_determinants():
    module = einfuse.compile(onnx_model("(float[b,n,n] x) => (float[b] y) { y = Det(x) }"))
    for n in (0, 1, 2, 13):
        x = RNG.standard_normal((4, n, n)).astype(np.float32)
        x[0], x[1, :, :1] = np.eye(n)[::-1], 0
        assert_close(module.run({"x": x}), {"y": np.linalg.det(x)})
