"""Input beyond the limits is refused, with its cause. The tests of each front end have the malformed models."""

import os

import numpy as np
import onnx
import pytest
from support import onnx_model

import einfuse
from einfuse import ops

X = np.ones(4, np.float32)
HUGE = 10**14


def text(statements, x="float32[4]"):
    return f'- einstein_v2("{statements}", input_dict={{"x": "{x}"}})'


def longs(*numbers):
    return np.array(numbers, np.int64)


def doubling_functions(count):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = f"{header} f0 (a) => (b) {{ b = Neg(a) }}"
    for k in range(count):
        functions += f"{header} f{k + 1} (a) => (b) {{ t = local.f{k}(a) b = local.f{k}(t) }}"
    return onnx_model(f"(float[4] x) => (float[4] y) {{ y = local.f{count}(x) }}", functions)


def sparse(length):
    model = onnx_model("(float[1] x) => (float[?] y) { y = Add(x, w) }")
    value, place = onnx.numpy_helper.from_array(X[:1], "w"), onnx.numpy_helper.from_array(longs(0))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(value, place, [length]))
    return model


def undecodable(word):
    data = onnx_model("(float[4] feed) => (float[4] y) { y = Softmax<axis=0>(feed) }").SerializeToString()
    return onnx.ModelProto.FromString(data.replace(word, b"\xff" * len(word)))


AXES = [f"A{k}" for k in range(65)]
REFUSED = {
    "elements": (text(f"y[A, B] = x[0] where A in {HUGE}, B in {HUGE}"), r"(?s)too large.*y\[A, B\]"),
    "strides": (text(f"y[A, B, C] = x[0] where A in {HUGE}, B in {HUGE}, C in 0"), "too large"),
    "terms": (text(f"y[] +=! x[(A + B) % 4] where A in {HUGE}, B in {HUGE}"), "reduction .* too large"),
    "axes": (text(f"y[{', '.join(AXES)}] = x[0] where {', '.join(f'{x} in 1' for x in AXES)}"), "65 axes"),
    "parentheses": (text(f"y[N] = {'(' * 5000}x[N]{')' * 5000}"), "nested"),
    "calls": (text("y[N] = x[N]" + ".call(`exp`)" * 20_000), "nested"),
    "text": (text("y[N] = x[N]" + " " * 2**24), "at most 16,777,216 characters"),
    "input": (onnx_model(f"(float[{2**62},8] x) => (float[?,?] y) {{ y = Neg(x) }}"), "input 'x': .* too large"),
    "tile": (onnx_model("(float[4] x) => (float[?] y) { y = Tile(x, s) }", s=longs(2**62)), "Tile 'y': .* too large"),
    "rank": (onnx_model("(float[1] x) => (float[] y) { y = Reshape(x, s) }", s=longs(*[1] * 99)), "'y': .* 99 axes"),
    "shape": (
        onnx_model(
            f"(float[1] x) => (float[] y) <int64 a = {{1}}, int64 b = {{{2**40}}}> "
            "{ s = Range(a, b, a) y = Reshape(x, s) }"
        ),
        "Reshape 'y': .* too large to decide shapes",
    ),
    "functions": (doubling_functions(40), "f40 'y': .* over 1,000,000 nodes"),
    "sparse": (sparse(2**46), "initializer 'w': there is not enough memory"),
    "input's name": (undecodable(b"feed"), "not UTF-8"),
    "operator's name": (undecodable(b"Softmax"), "not UTF-8"),
    "attribute's name": (undecodable(b"axis"), "not UTF-8"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_compile_refuses(name):
    source, message = REFUSED[name]
    with pytest.raises(einfuse.Error, match=message):
        einfuse.compile(source)


def test_pinned_sizes_and_built_programs_have_the_same_limits():
    with pytest.raises(einfuse.Error, match="too large"):
        einfuse.compile(onnx_model("(float[n,m] x) => (float[n,m] y) { y = Softmax(x) }"), {"x": (10**30, 3)})
    with pytest.raises(einfuse.Error, match="too large"):
        ops.input("a", [2**40, 1]) * ops.input("b", [1, 2**40])


@pytest.mark.parametrize(
    ("statements", "size", "message"),
    [
        ("y[A, B] = const(1.0) where A in n:1, B in n:1", 2**40, "output 'y' of shape .* too large"),
        ("y[A, B] = const(1.0) where A in n:1, B in n:1", 2**23, "cannot allocate a result"),
        ("y[] +=! (A * B).cast(`float32`) where A in n:1, B in n:1", 2**40, "the kernel for y would run for years"),
        (
            "t[A, B] +=! (A * B * K).cast(`float32`) where A in n:1, B in n:1, K in 9; y[A] +=! t[A, B] * t[B, A]",
            5_931_000,  # nearly all of the address space, so that no system overcommits it
            "cannot allocate .* bytes",
        ),
    ],
)
def test_sizes_that_overflow_or_exceed_memory_are_refused_and_the_module_lives_on(statements, size, message):
    module = einfuse.compile(text(statements, "float32[n:4, 0]"))
    with pytest.raises(einfuse.Error, match=message):
        module(np.empty((size, 0), np.float32))
    assert np.isfinite(module(np.empty((3, 0), np.float32))).all()


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """Saves a model in `store`, with its data beside it, and gives a function that links files into `view`."""
    monkeypatch.setenv("EINFUSE_CACHE", str(tmp_path / "compiled"))
    (store := tmp_path / "cache" / "store").mkdir(parents=True)
    (view := tmp_path / "cache" / "view").mkdir()
    model = onnx_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=X)
    onnx.save(model, store / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    (tmp_path / "m.data").write_bytes(X.tobytes())

    def link(model_is_link, data):
        if os.name != "posix":
            pytest.skip("posix only")
        (view / "m.data").symlink_to(data)
        (os.symlink if model_is_link else os.rename)(store / "m.onnx", view / "m.onnx")
        return view / "m.onnx"

    return link


def test_a_download_cache_may_link_both_the_model_and_its_data(linked):
    np.testing.assert_array_equal(einfuse.compile(linked(True, "../store/m.data"))(X), 2 * X)


@pytest.mark.parametrize(("model_is_link", "data"), [(False, "../store/m.data"), (True, "../../m.data")])
def test_a_link_may_not_lead_further_than_the_model_does(linked, model_is_link, data):
    with pytest.raises(einfuse.Error, match=r"initializer 'w': .* outside the model's folder"):
        einfuse.compile(linked(model_is_link, data))


@pytest.mark.parametrize(
    ("location", "message"),
    [("w" * 5000, "is missing"), ("w\0", "outside"), (None, "outside")],
    ids=["long", "nul", "absolute"],
)
def test_a_location_that_is_no_file_beside_the_model(location, message, tmp_path):
    model = onnx_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=X)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    model.graph.initializer[0].external_data[0].value = location or str(tmp_path / "m.data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(einfuse.Error, match=message):
        einfuse.compile(path)


@pytest.mark.parametrize(("fault", "message"), [(MemoryError, "not enough memory"), (RecursionError, "nested")])
def test_a_pass_that_runs_out_of_room_is_a_refusal(fault, message, monkeypatch):
    def exhausted(*_):
        raise fault

    monkeypatch.setattr("einfuse._build.pipeline.rewrite", exhausted)
    with pytest.raises(einfuse.Error, match=message):
        einfuse.compile(ops.exp(ops.input("x", [4])))


def test_a_session_names_missing_external_data_whatever_the_model_is_called(tmp_path):
    model, path = onnx_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=X), tmp_path / "model.bin"
    onnx.save(model, path, "protobuf", save_as_external_data=True, location="m.data", size_threshold=0)
    (tmp_path / "m.data").unlink()
    with pytest.raises(einfuse.Error, match=r"external data file .*m\.data"):
        einfuse.InferenceSession(path)
