"""A feed means what its caller meant by it, or is refused."""

import numpy as np
import onnx
import pytest
from support import assert_same, onnx_model, onnx_runtime

import einfuse
from einfuse import ops

X = np.float32([1, 2])
DEFAULTS = onnx_model(
    "(float[2] x, float[1] gain, float[p] past) => (float[?] y) { t = Mul(x, gain) y = Concat<axis=0>(past, t) }",
    gain=np.float32([2]),
    past=np.float32([7]),
)


@pytest.mark.parametrize("way", ["module", "session"])
def test_a_feed_overrides_an_initializer(way):
    module, session = einfuse.compile(DEFAULTS), einfuse.InferenceSession(DEFAULTS.SerializeToString())
    for extra in [{}, {"gain": np.float32([10])}, {"past": X}, {"past": X[:0], "gain": X[:1]}, {"gain": X[1:]}, {}]:
        feeds = {"x": X} | extra
        actual = module.run(feeds) if way == "module" else {"y": session.run(None, feeds)[0]}
        assert_same(actual, onnx_runtime(DEFAULTS)(feeds))


def test_a_shape_makes_an_initializer_an_ordinary_input():
    assert einfuse.compile(DEFAULTS, {"gain": [1]})(X, [3]).tolist() == [7, 3, 6]


def test_an_override_never_comes_from_a_model_that_has_changed(tmp_path):
    onnx.save(DEFAULTS, path := tmp_path / "model.onnx")
    module, other = einfuse.compile(path, threads=5), onnx.load(path)
    other.graph.node[0].op_type = "Add"
    onnx.save(other, path)
    with pytest.raises(einfuse.Error, match="has changed"):
        module.run({"x": X, "gain": [1]})


@pytest.mark.parametrize("value", [[np.array([300, 1])], [np.array([3, -1])], [[np.int64(256), 0]], [[0, 256]]])
def test_integers_in_a_list_never_wrap(value):
    module = einfuse.compile(onnx_model("(uint8[1,2] x) => (uint8[1,2] y) { y = Identity(x) }"))
    assert module([np.array([255, 0])]).tolist() == [[255, 0]]
    with pytest.raises(einfuse.Error, match="out of bounds for uint8"):
        module(value)


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = pytest.importorskip("torch").tensor([1 + 1j, 1 + 2j]).conj().imag
    assert einfuse.compile(ops.input("x", [2]) * 1)(x).tolist() == [-1, -2]
