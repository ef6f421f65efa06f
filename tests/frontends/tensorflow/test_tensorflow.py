"""Frozen TensorFlow graphs, against what TensorFlow computed (tools/write_tensorflow_cases.py) and against NumPy."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import EFFORT, SHARED, assert_close

import einfuse
from einfuse._api.sources import open_source
from einfuse._tensor.interpreter import interpret

graph_pb2 = pytest.importorskip("tensorboard.compat.proto.graph_pb2")
text_format = pytest.importorskip("google.protobuf.text_format")

CASES = zipfile.ZipFile(Path(__file__).with_name("tensorflow_cases.zip"))
NAMES = [name.removesuffix(".pb") for name in CASES.namelist() if name.endswith(".pb")]


def stored(name, folder):
    arrays = np.load(CASES.extract(f"{name}.npz", folder))
    feeds, outputs = ({k.split()[1]: v for k, v in arrays.items() if kind in k} for kind in ("input ", "output "))
    return CASES.extract(f"{name}.pb", folder), feeds, outputs


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_operators_match_tensorflow(name, pinned, tmp_path):
    path, feeds, outputs = stored(name, tmp_path)
    program = open_source(path).load({key: x.shape for key, x in feeds.items() if pinned}, {})
    assert_close(interpret(program, feeds), outputs)


@pytest.mark.parametrize("name", ["transformer", "version_one", "branches_in_frames"])
def test_compiled_graphs_match_tensorflow(name, tmp_path):
    path, feeds, outputs = stored(name, tmp_path)
    assert_close(einfuse.compile(path).run(feeds), outputs)


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
def test_nasnet_gives_the_stored_output():
    arrays = np.load(SHARED / "cases" / "nasnet_cifar.npz")
    assert_close(
        einfuse.compile(SHARED / "cases" / "nasnet_cifar.pb").run(dict(arrays)), {"Identity": arrays["logits"]}
    )


def node(name, op, *inputs, **attributes):
    fields = [f'input: "{x}"' for x in inputs] + [f'attr {{key: "{k}" value {{{v}}}}}' for k, v in attributes.items()]
    return f'node {{name: "{name}" op: "{op}" {" ".join(fields)}}}'


def dims(shape):
    return " ".join(f"dim {{size: {n}}}" for n in shape)


def placeholder(name, shape, dtype="DT_FLOAT"):
    return node(name, "Placeholder", dtype=f"type: {dtype}", shape=f"shape {{{dims(shape)}}}")


def integers(name, values, shape=None):
    listed = (
        f"tensor_shape {{{dims(np.shape(values) if shape is None else shape)}}} int_val: {np.ravel(values).tolist()}"
    )
    return node(name, "Const", value=f"tensor {{dtype: DT_INT32 {listed}}}")


@pytest.fixture
def save(tmp_path):
    def write(*nodes, name="graph.pb", versions="versions {producer: 1205}"):
        graph = text_format.Parse(" ".join([*nodes, versions]), graph_pb2.GraphDef())
        (tmp_path / name).write_bytes(graph.SerializeToString())
        return tmp_path / name

    return write


def test_strided_slices_match_numpy(save):
    rng, x = np.random.default_rng(0), np.arange(120, dtype=np.float32).reshape(4, 5, 6)

    def subscript():
        start, end = (None if rng.random() < 0.3 else int(rng.integers(-8, 8)) for _ in range(2))
        return int(rng.integers(-4, 4)) if rng.random() < 0.3 else slice(start, end, int(rng.choice([-2, -1, 1, 1, 3])))

    for trial in range(100 * EFFORT):
        keys = [subscript() for _ in range(rng.integers(1, 4))]
        for extra in (None, ..., None):
            if rng.random() < 0.4:
                keys.insert(rng.integers(len(keys) + 1), extra)
        parts = [k if isinstance(k, slice) else slice(k, k + 1) if isinstance(k, int) else slice(0, 0) for k in keys]
        masks = {
            "begin": [part.start is None for part in parts],
            "end": [part.stop is None for part in parts],
            "ellipsis": [key is ... for key in keys],
            "new_axis": [key is None for key in keys],
            "shrink_axis": [isinstance(key, int) for key in keys],
        }
        attributes = {f"{name}_mask": f"i: {np.dot(bits, 2 ** np.arange(len(bits)))}" for name, bits in masks.items()}
        bounds = [
            integers(name, [getattr(p, name) or int(name == "step") for p in parts])
            for name in ("start", "stop", "step")
        ]
        sliced = node("y", "StridedSlice", "x", "start", "stop", "step", **attributes)
        path = save(placeholder("x", x.shape if trial % 2 else [-1] * 3), *bounds, sliced)
        found = interpret(open_source(path).load({}, {}), {"x": x})["y"]
        np.testing.assert_array_equal(found, x[tuple(keys)], str(keys), strict=True)


def test_outputs_are_the_unread_nodes_in_any_order_of_nodes(save):
    halves = node("halves", "Split", "axis", "x:0", num_split="i: 2")
    spare = [integers("unused", 3), placeholder("label", [1]), node("init", "NoOp")]
    path = save(
        halves,
        node("sum", "AddV2", "x", "c"),
        placeholder("x", [4], "DT_INT32"),
        integers("axis", 0),
        *spare,
        integers("c", [1, 2], [4]),
        name="GRAPH.PB",
    )
    found = {name: value.tolist() for name, value in einfuse.compile(path).run({"x": [0, 10, 20, 30]}).items()}
    assert found == {"halves": [0, 10], "halves:1": [20, 30], "sum": [1, 12, 22, 32]}


def test_a_default_is_a_constant_unless_its_shape_is_pinned(save):
    scale = node("scale", "PlaceholderWithDefault", "two", dtype="type: DT_INT32", shape="shape {}")
    path = save(placeholder("x", [], "DT_INT32"), integers("two", 2), scale, node("y", "Mul", "x", "scale"))
    assert einfuse.compile(path)(4) == 8
    assert einfuse.compile(path, {"scale": ()})(4, 3) == 12


def test_an_input_may_give_an_axis(save):
    module = einfuse.compile(
        save(placeholder("x", [2, 2]), placeholder("a", [], "DT_INT32"), node("y", "Sum", "x", "a"))
    )
    assert [module([[1, 2], [3, 4]], axis).tolist() for axis in (0, 1)] == [[4, 6], [3, 7]]


def test_a_negative_index_is_refused(save):
    module = einfuse.compile(
        save(placeholder("x", [3]), placeholder("i", [], "DT_INT32"), node("y", "Gather", "x", "i"))
    )
    with pytest.raises(einfuse.Error, match=r"out of range.*Gather 'y'"):
        module([1, 2, 3], -1)


@pytest.mark.parametrize(("aligned", "centred"), [(False, False), (True, False), (False, True)])
def test_nearest_resizing_rounds_as_tensorflow_does(aligned, centred, save):
    """In float32, 23 * (14 / 46) falls short of 7."""
    flags = {"align_corners": f"b: {aligned}", "half_pixel_centers": f"b: {centred}"}
    for old, new in [(14, 46), (26, 22), (5, 10), (7, 1), (9, 33)]:
        resize = node("y", "ResizeNearestNeighbor", "x", "size", **flags)
        path = save(placeholder("x", [1, 1, -1, 1]), integers("size", [1, new]), resize)
        y = interpret(open_source(path).load({}, {}), {"x": np.arange(old, dtype="f").reshape(1, 1, -1, 1)})["y"]
        lost = aligned and new > 1
        places = (np.arange(new, dtype="f") + centred / 2) * (np.float32(old - lost) / np.float32(new - lost))
        assert y.ravel().tolist() == np.minimum(np.floor(places.astype(float) + aligned / 2), old - 1).tolist()


def test_means_of_integers_do_not_wrap(save):
    path = save(placeholder("x", [300], "DT_INT8"), integers("axis", 0), node("y", "Mean", "x", "axis"))
    assert einfuse.compile(path)(np.full(300, 100, np.int8)) == 100


def test_a_minus_one_may_come_from_data(save):
    given, x = placeholder("s", [2], "DT_INT32"), np.arange(12, dtype="f").reshape(3, 4)
    reshape = einfuse.compile(save(placeholder("x", [3, 4]), given, node("y", "Reshape", "x", "s")))
    assert [reshape(x, shape).shape for shape in ([-1, 2], [2, -1], [4, 3])] == [(6, 2), (2, 6), (4, 3)]
    path = save(placeholder("x", [3, 4]), given, integers("b", [1, 1]), node("y", "Slice", "x", "b", "s"), name="s.pb")
    np.testing.assert_array_equal(einfuse.compile(path)(x, [-1, 2]), x[1:, 1:3], strict=True)


@pytest.mark.parametrize("versions", ["", "versions {producer: 21}"])
def test_an_empty_shape_means_any_rank_in_old_graphs(versions, save):
    path = save(placeholder("x", []), node("y", "Neg", "x"), versions=versions)
    assert einfuse.compile(path, {"x": [1, 2]})([[1, 2]]).tolist() == [[-1, -2]]
    with pytest.raises(einfuse.Error, match="pin its shape"):
        einfuse.compile(path)


X = placeholder("x", [2, 3])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([X, node("a", "Qr", "x"), node("b", "Svd", "a"), node("c", "Qr", "b")], r"Qr \(2 nodes.*Svd \(node 'b'\)"),
        ([X, node("w", "VariableV2"), node("y", "Mul", "x", "w")], "freeze it first"),
        ([X, node("y", "Mul", "x", "w")], "Mul 'y': nothing defines 'w'"),
        ([X, node("y", "Mul", "x")], "Mul 'y'"),
        ([X, node("y", "Relu", "x:1")], "output 1 of 'x'"),
        ([X, X], "two nodes are named 'x'"),
        ([node("a", "Neg", "b"), node("b", "Neg", "a"), node("c", "Neg", "a")], "cycle"),
        ([X, node("y", "Unpack", "x", num='s: "two"')], "Unpack 'y': .* malformed"),
        ([X, integers("s", [4]), node("y", "Reshape", "x", "s")], r"Reshape 'y': .* 6 elements"),
        ([integers("c", [1, 2, 3], [2]), node("y", "Neg", "c")], "Const 'c': .* malformed"),
        (
            [node("x", "Placeholder", dtype="type: DT_FLOAT"), node("y", "Neg", "x")],
            "Placeholder 'x': .* pin its shape",
        ),
        ([placeholder("x", [], "DT_STRING"), node("y", "Neg", "x")], "element type string"),
    ],
)
def test_bad_graphs_are_refused(nodes, message, save):
    with pytest.raises(einfuse.Error, match=message):
        einfuse.compile(save(*nodes))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a frozen TensorFlow graph"),
        (CASES.read("moves.pb")[:1001], "truncated"),
        (b"\x08\x01\x12\x00", "SavedModel"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=["empty", "truncated", "saved model", "pointer"],
)
def test_other_files_are_refused(data, message, tmp_path):
    (tmp_path / "model.pb").write_bytes(data)
    with pytest.raises(einfuse.Error, match=message):
        einfuse.compile(tmp_path / "model.pb")
