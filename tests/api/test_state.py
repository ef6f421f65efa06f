"""Outputs that are bound to inputs grow in place, and behave as if they did not."""

import numpy as np
import pytest
from support import assert_close, onnx_model, onnx_runtime

import einfuse

MODEL = onnx_model(
    """(float[b,2,t,8] x, float[b,2,p,8] k, float[b,2,8,p] v)
    => (float[b,2,t,8] y, float[b,2,?,8] k2, float[b,2,8,?] v2) {
        kn = MatMul(x, w) kc = Concat<axis=2>(k, kn) k2 = Identity(kc) vn = Transpose<perm=[0,1,3,2]>(x)
        v2 = Concat<axis=3>(v, vn) kt = Transpose<perm=[0,1,3,2]>(kc) s = MatMul(x, kt) a = Softmax<axis=-1>(s)
        vt = Transpose<perm=[0,1,3,2]>(v2) y = MatMul(a, vt) }""",
    w=np.random.default_rng(0).standard_normal((8, 8), np.float32),
)
STATE = {"k": "k2", "v": "v2"}
EMPTY = {"k2": np.empty((3, 2, 0, 8), np.float32), "v2": np.empty((3, 2, 8, 0), np.float32)}


@pytest.fixture(scope="module")
def step():
    einfuse.compile(MODEL, state=STATE)
    module, reference, rng = einfuse.compile(MODEL, state=STATE), onnx_runtime(MODEL), np.random.default_rng(0)

    def checked(last, tokens=1):
        feeds = {"x": rng.standard_normal((3, 2, tokens, 8), np.float32), "k": last["k2"], "v": last["v2"]}
        wanted = reference({name: np.ascontiguousarray(feed) for name, feed in feeds.items()})
        assert_close(outputs := module.run(feeds), wanted)
        return outputs

    return checked


def test_the_cache_is_copied_only_when_it_doubles(step):
    history = [step(EMPTY, tokens=5)]
    for _ in range(150):
        history.append(step(history[-1]))
    for name in STATE.values():
        assert len({outputs[name].ctypes.data for outputs in history}) == 3


def test_earlier_results_stay_as_they_were_when_generation_branches(step):
    root = step(EMPTY, tokens=3)
    first = step(root)
    kept = {name: array.copy() for name, array in first.items()}
    second = step(root, tokens=2)
    assert np.shares_memory(first["k2"], root["k2"]) and not np.shares_memory(second["k2"], root["k2"])
    step({"k2": second["k2"][:, :, :2], "v2": second["v2"][..., :2]})
    step({name: array.copy() for name, array in first.items()})
    assert_close(first, kept)


@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (1, 2), (2, 1)])
def test_a_state_may_have_unit_axes(batch, heads):
    start = f"float[{batch},{heads}"
    model = onnx_model(f"({start},t,8] x, {start},p,8] k) => ({start},?,8] k2) {{ k2 = Concat<axis=2>(k, x) }}")
    module, x = einfuse.compile(model, state={"k": "k2"}), np.random.default_rng(0).random((batch, heads, 90, 8), "f")
    first = module(x[:, :, :80], x[:, :, :0])
    second = module(x[:, :, 80:], first)
    assert np.shares_memory(second, first)
    np.testing.assert_array_equal(second, x)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"k": "nothing"}, "the outputs"),
        ({"k": "y"}, "not 'k' with something appended"),
        ({"x": "k2"}, "not 'x' with something appended"),
        (["k"], "must map names"),
    ],
)
def test_a_bad_binding_is_refused(state, reason):
    with pytest.raises(einfuse.Error, match=reason):
        einfuse.compile(MODEL, state=state)


def test_shapes_are_checked(step):
    module, last = einfuse.compile(MODEL, state=STATE), step(EMPTY)
    with pytest.raises(einfuse.Error, match="size p is 1 in axis 2 of 'k', but 0"):
        module(last["y"], last["k2"], EMPTY["v2"])


def test_a_saved_module_keeps_its_state(step, tmp_path):
    einfuse.compile(MODEL, state=STATE).save(tmp_path / "module.efm")
    module, first = einfuse.load(tmp_path / "module.efm"), step(EMPTY)
    feeds = {"x": first["y"], "k": first["k2"], "v": first["v2"]}
    second = module.run(feeds)
    assert np.shares_memory(second["v2"], first["v2"])
    assert_close(second, onnx_runtime(MODEL)({name: feed.copy() for name, feed in feeds.items()}))


def test_a_state_that_was_reshaped_is_read_as_it_now_is():
    model = onnx_model("(float[b,t] x, float[b,p] k) => (float[b,?] k2) { k2 = Concat<axis=1>(k, x) }")
    module, x = einfuse.compile(model, state={"k": "k2"}), np.arange(6, dtype=np.float32)
    first = module(x[None], x[None, :0])
    first.shape = 2, 3
    np.testing.assert_array_equal(module(-x[:2, None], first), [[0, 1, 2, 0], [3, 4, 5, -1]])


def test_state_beside_branches_sizes_from_data_and_reads_of_the_past():
    model = onnx_model(
        """(float[2,t] x, float[2,p] k, bool cached) => (float[2,?] k2, float[2,1] old, int64[2,?] places)
        <int64[1] one = {1}> {
            k2 = If(cached) <then_branch = a () => (float[2,?] c) { n = Neg(x) c = Concat<axis=1>(k, n) },
                             else_branch = b () => (float[2,?] d) { d = Abs(x) }>
            old = ReduceSum(k, one) places = NonZero(k2) }"""
    )
    module, judge, past = einfuse.compile(model, state={"k": "k2"}), onnx_runtime(model), np.empty((2, 0), np.float32)
    for token in range(5):
        feeds = {"x": np.float32([[token], [1]]), "k": past, "cached": np.array(token > 0)}
        assert_close(outputs := module.run(feeds), judge(feeds | {"k": past.copy()}))
        assert np.shares_memory(outputs["k2"], past) == (token > 1)
        past = outputs["k2"]


def test_a_state_that_may_be_cut_back_grows_in_place_whenever_it_is_not():
    model = onnx_model(
        """(float[2,t] x, float[2,p] k, float[m] limit) => (float[2,?] k2) <int64[1] zero = {0}, int64[1] one = {1}> {
        end = Shape(limit) kept = Slice(k, zero, end, one) k2 = Concat<axis=1>(kept, x) }"""
    )
    module, x = einfuse.compile(model, state={"k": "k2"}), np.float32([[1, 2], [3, 4]])
    first = module(x, x, np.empty(9, np.float32))
    cut, whole = module(-x, first, np.empty(1, np.float32)), module(2 * x, first, np.empty(9, np.float32))
    assert np.shares_memory(whole, first) and not np.shares_memory(cut, first)
    assert (cut[0].tolist(), whole[1].tolist()) == ([1, -1, -2], [3, 4, 3, 4, 6, 8])


@pytest.mark.parametrize("rows", [2, 20_000])
def test_a_write_to_a_session_s_cache_never_reaches_an_earlier_result(rows):
    model = onnx_model("(float[n,t] x, float[n,p] k) => (float[n,?] k2) { k2 = Concat<axis=1>(k, x) }")
    session, x = einfuse.InferenceSession(model.SerializeToString()), np.ones((rows, 1), np.float32)
    (first,) = session.run(None, {"x": x, "k": x[:, :0]})
    first[0] = 5
    (second,) = session.run(None, {"x": x, "k": first})
    assert np.shares_memory(first, second) == (rows > 2)
    if rows > 2:
        for shared in (first, second):
            with pytest.raises(ValueError, match="read-only"):
                shared *= 2
        first = first.copy()
    second *= 2
    np.testing.assert_array_equal(first[:2], [[5], [1]])
    np.testing.assert_array_equal(session.run(None, {"x": x, "k": second})[0][:2], [[10, 2, 1], [2, 2, 1]])
