"""`einfuse.compile` and its modules, as a user meets them: feeds, refusals and the cache."""

import numpy as np
import onnx
import pytest
from support import guarded, onnx_model

import einfuse
from einfuse._base.files import cache_folder
from einfuse._build import cache, pipeline

X, W = np.arange(12, dtype=np.float32).reshape(3, 4), np.arange(8, dtype=np.float32).reshape(4, 2)
PRODUCT = (
    '- einstein_v2("y[N, M] +=! x[N, K] * w[K, M]", input_dict={"x": "float32[n:3, k:4]", "w": "float32[k:4, 2]"})'
)


@pytest.fixture(scope="module")
def product():
    return einfuse.compile(PRODUCT)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 3, 1)[:, ::3],
    "backward": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "misaligned": misaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "read-only": lambda x: guarded(x, at_end=True),
    "list": np.ndarray.tolist,
    "buffer": memoryview,
    "dlpack": OnlyDlpack,
    "strided dlpack": lambda x: OnlyDlpack(np.asfortranarray(x)),
}


@pytest.mark.parametrize("form", FORMS)
def test_feeds_of_any_layout(product, form):
    x, w = FORMS[form](X), FORMS[form](W)
    np.testing.assert_array_equal(product.run({"x": x, "w": w})["y"], X @ W, strict=True)
    np.testing.assert_array_equal(product(w, x), X @ W, strict=True)


def test_a_broadcast_feed(product):
    x = np.broadcast_to(X[1], (5, 4))
    np.testing.assert_array_equal(product(W, x), x @ W)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X.astype(np.float64), "w": W}, "'x' must be float32.* its type is float64"),
        ({"x": X.astype(np.int32), "w": W}, "its type is int32"),
        ({"x": X[0], "w": W}, r"'x' must be float32\[n, k\], but its shape is \[4\]"),
        ({"x": X, "w": X.T}, r"'w' must be .* its shape is \[4, 3\]"),
        ({"x": X.T, "w": W}, "size k is 4 in axis 0 of 'w', but 3 in axis 1 of 'x'"),
        ({"X": X, "w": W}, "missing input 'x'.* the feeds are .'X', 'w'."),
        ({"x": None, "w": W}, "'x'"),
        ({"x": [[1], [2, 3]], "w": W}, "'x' cannot be read"),
        ({"x": [["1", "2", "3", "4"]], "w": W}, "'x'"),
        ({"x": [[None] * 4], "w": W}, "'x'"),
        ([X, W], "takes a mapping"),
    ],
)
def test_unsuitable_feeds_are_refused(product, feeds, message):
    with pytest.raises(einfuse.Error, match=message):
        product.run(feeds)


def test_the_number_of_positional_inputs_is_checked(product):
    with pytest.raises(einfuse.Error, match=r"takes 2 inputs \(w, x\), but got 1"):
        product(X)


def test_plain_numbers_take_the_input_type_only_if_they_fit():
    module = einfuse.compile(onnx_model("(uint8[n] x) => (uint8[n] y) { y = Add(x, x) }"))
    np.testing.assert_array_equal(module([1, 100]), np.array([2, 200], np.uint8), strict=True)
    for values in ([256], [-1], [1.5]):
        with pytest.raises(einfuse.Error, match="'x'"):
            module(values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": 3}, "cannot compile a int"),
        ({"source": "absent.onnx"}, "cannot read absent.onnx"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"target": "cpu:z80"}, "unknown processor"),
        ({"shapes": {"z": (1,)}}, "shapes names z"),
        ({"shapes": {"x": (-1, 4)}}, "negative"),
        ({"shapes": {"x": 3}}, "shapes must map"),
    ],
)
def test_unsuitable_arguments_are_refused(arguments, message):
    with pytest.raises(einfuse.Error, match=message):
        einfuse.compile(**{"source": PRODUCT, **arguments})


def test_outputs_are_in_order_and_share_no_memory():
    graph = "(float[n,4] x) => (float[n,4] z, float[n,4] x, float[n,4] a, float[4,2] w, float[?] flat) {"
    graph += " z = Neg(x) a = Neg(x) flat = Reshape(x, all) }"
    module = einfuse.compile(onnx_model(graph, w=W, all=np.array([-1])))
    for _ in range(2):
        results = module.run({"x": X})
        assert list(results) == ["z", "x", "a", "w", "flat"]
        for result, expected in zip(results.values(), (-X, X, -X, W, X.ravel()), strict=True):
            np.testing.assert_array_equal(result, expected)
            assert not np.shares_memory(result, X)
            result[...] = 99


def test_a_scatter_leaves_its_feed_alone():
    text = '- einstein_v2("t[p[N]] +=. u[N]", input_dict={"t": "float32[3]", "p": "int32[4]", "u": "float32[4]"})'
    feeds = {"t": np.zeros(3, np.float32), "p": np.array([2, 0, 2, 2], np.int32), "u": X[1]}
    (result,) = einfuse.compile(text).run({name: guarded(feed, at_end=True) for name, feed in feeds.items()}).values()
    assert result.tolist() == [5, 0, 17]


LOOKUPS = {
    "elements": "y[N] = x[p[N], 0]",
    "rows": "y[N, M] = x[p[N], M]",
    "sum": "y[M] +=! x[p[N], M]",
    "product": "y[N, J] +=! x[p[N], M] * x[J, M]",
    "guarded": "y[N] = x[p[N], 1].when([p[N] != 77], 0.0)",
    "scatter": "x[p[N], M] +=. const(1.0) where M in 19",
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_from_data_is_checked(name):
    inputs = '{"x": "float32[r:5, 19]", "p": "int64[n:9]"}'
    module = einfuse.compile(f'- einstein_v2("{LOOKUPS[name]}", input_dict={inputs})', threads=2)
    x, good = guarded(np.ones((5, 19), np.float32), at_end=True), np.arange(20_003) % 5
    expected = module(good, x)
    for place in (0, 9_001, -1):
        for bad in (5, -1, 2**32, 2**63 - 1, -(2**63)):
            p = good.copy()
            p[place] = bad
            with pytest.raises(einfuse.Error, match="out of range"):
                module(p, x)
    if name != "product":
        with pytest.raises(einfuse.Error, match="out of range"):
            module(good, x[:0])
    np.testing.assert_array_equal(module(good, x), expected)


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_an_index_into_a_pinned_short_axis_is_checked(rows):
    model = onnx_model("(float[r,3] x, int64[n] p) => (float[n,3] y) { y = Gather(x, p) }")
    module, x = einfuse.compile(model, {"x": (rows, 3)}), np.ones((rows, 3), np.float32)
    assert module(x, np.zeros(0, np.int64)).shape == (0, 3)
    with pytest.raises(einfuse.Error, match="out of range"):
        module(x, np.array([rows]))


def test_an_index_that_a_condition_rules_out_is_not_checked():
    text = f'- einstein_v2("{LOOKUPS["guarded"]}", input_dict={{"x": "float32[3, 4]", "p": "int64[n:9]"}})'
    assert einfuse.compile(text)([2, 77, 0] * 7, X).tolist() == [9, 0, 1] * 7


def test_values_that_decide_shapes_are_found_one_after_another():
    functions = '<domain: "local", opset_import: ["": 18]> fold (a, s) => (b) { b = Reshape(a, s) }'
    graph = "(float[n,m] x, int64[3] first, int64[2] second) => (float[?,?,?] t, float[?,?] y) {"
    module = einfuse.compile(onnx_model(graph + " t = local.fold(x, first) y = local.fold(t, second) }", functions))
    for first, second in [([2, 2, 3], [6, 2]), ([2, 2, 3], [1, 12]), ([1, 12, 1], [6, 2])]:
        t, y = module(X, first, second)
        np.testing.assert_array_equal(t, X.reshape(first), strict=True)
        np.testing.assert_array_equal(y, X.reshape(second), strict=True)
    with pytest.raises(einfuse.Error, match=r"Reshape|fold"):
        module(X, [2, 2, 3], [5, 5])


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Has an entry for each program that is really compiled. The cache starts empty."""
    calls, build = [], pipeline.build
    monkeypatch.setenv("EINFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "build", lambda *args: calls.append(args) or build(*args))
    return calls


def weighted(w):
    return onnx_model("(float[n,4] x) => (float[n,2] y) { y = MatMul(x, w) }", w=w)


def test_the_cache_serves_only_the_same_request(builds):
    requests = [{"threads": 1}, {"threads": 2}, {"threads": 1, "shapes": {"x": (3, 4)}}]
    for request in requests * 2:
        np.testing.assert_array_equal(einfuse.compile(weighted(W), **request)(X), X @ W)
    assert len(builds) == 3
    einfuse.compile(weighted(W), target="cpu:neoverse-n1", threads=1)
    np.testing.assert_array_equal(einfuse.compile(weighted(-W), threads=1)(X), X @ -W)
    assert len(builds) == 5


def test_a_changed_file_is_compiled_again(builds, tmp_path):
    for w in (W, W, -W, W):
        onnx.save(weighted(w), tmp_path / "model.onnx")
        np.testing.assert_array_equal(einfuse.compile(tmp_path / "model.onnx")(X), X @ w)
    assert len(builds) == 2


def test_changed_external_data_is_compiled_again(builds, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(weighted(W), path, save_as_external_data=True, location=data.name, size_threshold=0)
    for w in (W, W, -W):
        data.write_bytes(w.tobytes())
        np.testing.assert_array_equal(einfuse.compile(path)(X), X @ w)
    assert len(builds) == 2
    data.unlink()
    with pytest.raises(einfuse.Error, match="missing"):
        einfuse.compile(path)


def test_external_data_that_changes_during_a_compile_leaves_no_wrong_entry(builds, monkeypatch, tmp_path):
    path, data, build = tmp_path / "model.onnx", tmp_path / "weights", pipeline.build
    onnx.save(weighted(W), path, save_as_external_data=True, location=data.name, size_threshold=0)
    monkeypatch.setattr(pipeline, "build", lambda *args: data.write_bytes((-W).tobytes()) and build(*args))
    np.testing.assert_array_equal(einfuse.compile(path)(X), X @ W)
    np.testing.assert_array_equal(einfuse.compile(path)(X), X @ -W)


def test_a_model_that_changes_between_hashing_and_reading_is_refused(builds, monkeypatch, tmp_path):
    onnx.save(weighted(W), path := tmp_path / "model.onnx")
    monkeypatch.setattr(cache, "load", lambda *_: onnx.save(weighted(-W), path))
    with pytest.raises(einfuse.Error, match="has changed"):
        einfuse.compile(path)


def test_a_model_that_is_compiled_at_a_call_must_not_have_changed():
    model = onnx_model("(float[n,m] x, int64[1] s) => (float[?,?] y) { t = Neg(x) y = ReduceSum(t, s) }")
    module = einfuse.compile(model)
    model.graph.node[0].op_type = "Abs"
    with pytest.raises(einfuse.Error, match="has changed"):
        module(X, [1])


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place:][1:]


@pytest.mark.parametrize("place", [0, 20, 33, 39, 500, -1])
@pytest.mark.parametrize("damage", [flipped, lambda data, place: data[:place]], ids=["flipped", "truncated"])
def test_a_damaged_entry_is_replaced(builds, damage, place):
    einfuse.compile(weighted(W))
    (entry,) = cache_folder().glob("*.module")
    entry.write_bytes(damage(entry.read_bytes(), place))
    for _ in range(2):
        np.testing.assert_array_equal(einfuse.compile(weighted(W))(X), X @ W)
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_is_done_without(builds):
    cache_folder().write_text("a file where the folder should be")
    for _ in range(2):
        np.testing.assert_array_equal(einfuse.compile(weighted(W))(X), X @ W)
    assert len(builds) == 2


def test_a_full_cache_keeps_the_newest_entry(builds, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST_CACHE", 1)
    for w in (W, -W, -W):
        einfuse.compile(weighted(w))
    assert (len(builds), len(cache.entries())) == (2, 1)
