"""Loading ONNX models: shapes, functions, files, scale, and what is said about those that are refused."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest

from einfuse._base.errors import Error, InputError, ProgramError, UnsupportedError
from einfuse._frontends.onnx import NeedsValues, load
from einfuse._frontends.onnx.external import external_locations
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Stage


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> g {text}')


def run(program, **feeds):
    (result,) = interpret(program, {name: np.asarray(feed, np.float32) for name, feed in feeds.items()}).values()
    return result


def extents(program):
    stages = [tensor for tensor in program.tensors if isinstance(tensor, Stage)]
    return {str(axis.extent) for stage in stages for axis in stage.all_axes if axis.extent.value is None}


TWO_INPUTS = "(float[n,2] a, float[n,?] b, float[3] unread) => (float[] y) { y = Concat<axis=1>(a, b) }"


def test_pinning_a_name_pins_it_everywhere():
    program = load(parse(TWO_INPUTS), {"a": (5, 2)})
    assert list(map(repr, program.inputs)) == ["a: float32[5, 2]", "b: float32[5, b.1]", "unread: float32[3]"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": (1,)}, "no input 'c'; its inputs are 'a', 'b', 'unread'"),
        ({"a": (5, 3)}, "input 'a' has shape [n, 2], so it cannot be [5, 3]"),
        ({"a": (5,)}, "cannot be [5]"),
        ({"a": (-1, 2)}, "cannot be [-1, 2]"),
        ({"a": "5x2"}, "must be a sequence of integers"),
    ],
)
def test_bad_pins(shapes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(parse(TWO_INPUTS), shapes)


def test_a_clamped_length_is_the_length():
    text = """(float[n] x) => (float[] y) <float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}> {
        end = Shape(x) part = Slice(table, zero, end) doubled = Add(part, part) y = Add(x, doubled) }"""
    program = load(parse(text))
    assert extents(program) == {"n"}
    assert run(program, x=[1, 1]).tolist() == [3, 5]
    with pytest.raises(InputError, match="Add 'y': cannot broadcast an extent of 5 with one of 4"):
        run(program, x=np.ones(5))


def test_contracted_extents_are_checked_at_the_call():
    program = load(parse("(float[2,j] a, float[k,2] b) => (float[] y) { t = Relu(b) y = MatMul(a, t) }"))
    assert extents(program) == {"j"}
    with pytest.raises(InputError, match="MatMul 'y': cannot multiply rows of length 3 by columns of length 4"):
        run(program, a=np.ones((2, 3)), b=np.ones((4, 2)))


def test_a_size_of_zero_is_not_mistaken_in_a_reshape():
    program = load(parse("(float[m,k] x, float[n,j] z) => (float[] y) { s = Shape(z) y = Reshape(x, s) }"))
    assert run(program, x=np.ones((2, 3)), z=np.ones((3, 2))).shape == (3, 2)
    with pytest.raises(InputError, match="would copy"):
        run(program, x=np.ones((2, 0)), z=np.ones((0, 0)))


def test_stages_name_their_node():
    program = load(parse('(float[2,3] x) => (float[] y) { ["soft"] y = Softmax(x) }'))
    assert {tensor.origins for tensor in program.tensors if isinstance(tensor, Stage)} == {("Softmax 'soft'",)}


def test_all_needed_values_are_asked_for_at_once():
    model = parse("""(float[2,3] x, int64[1] added, int64[1] end, int64[1] summed) => (float[] y) <int64[1] at = {0}> {
        r = Slice(x, at, end) u = Unsqueeze(r, added) axes = Neg(summed) y = ReduceSum(u, axes) }""")
    with pytest.raises(NeedsValues) as refusal:
        load(model)
    assert refusal.value.names == ("added", "summed")
    values = {"added": np.array([0]), "summed": np.array([1])}
    feeds = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "end": np.array([1]), **values}
    assert interpret(load(model, values=values), feeds)["y"].tolist() == [[[3]]]


def test_functions_take_attributes_and_optional_inputs():
    text = """(float[2] x) => (float[] y) {
        t = local.f(x) top = Constant<value_float=1.0>() y = local.f<a=0.25>(t, top) }
        <domain: "local", opset_import: ["": 18]> f <a: float = 0.5> (p, top) => (q) {
            r = LeakyRelu<alpha: float = @a>(p) q = Clip(r, "", top) }"""
    assert run(load(parse(text)), x=[-8, 3]).tolist() == [-1, 1]


def test_a_condition_on_shapes_chooses_a_branch():
    model = parse("""(float[n] x) => (float[] y) <int64 two = {2}> { size = Size(x) c = Less(size, two) t = Abs(x)
        y = If<then_branch = a () => (float[] p) { p = Neg(t) }, else_branch = b () => (float[] t) {}>(c) }""")
    assert run(load(model, {"x": [1]}), x=[3]).tolist() == [-3]
    assert run(load(model, {"x": [2]}), x=[3, -4]).tolist() == [3, 4]
    assert [run(load(model), x=x).tolist() for x in ([3], [3, -4])] == [[-3], [3, 4]]


def test_nodes_may_come_in_any_order():
    assert run(load(parse("(float[1] x) => (float[] y) { y = Neg(t) t = Abs(x) }")), x=[-2]).tolist() == [-2]


def test_unsupported_operators_are_listed_together():
    text = """(float[4] x, int64[1] k) => (float[] y) {
        a = TfIdfVectorizer(x, k) b = TfIdfVectorizer(a, k) c = vendor.Magic(b)
        y = local.f(c) unread = ImageDecoder(x) }
        <domain: "local", opset_import: ["": 18]> f (p) => (q) { q = StringNormalizer(p) }"""
    with pytest.raises(UnsupportedError) as refusal:
        load(parse(text))
    listed = "StringNormalizer (node 'q'), TfIdfVectorizer (2 nodes, first 'a'), vendor.Magic (node 'c')"
    assert str(refusal.value) == f"unsupported operators: {listed}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t = Abs(y) y = Neg(t)", "cycle"),
        ("y = Abs(ghost)", "Abs 'y': nothing defines 'ghost'"),
        ("y = Abs(x) y = Neg(x)", "also an output"),
        ("y = Add(x)", "Add 'y': the operator cannot take 1 input(s)"),
        ("y = Add(x, five)", "input B is int64, but must match an earlier float32"),
        ("y = Not(x)", "input X cannot be float32"),
        ("y = Relu<alpha=1.0>(x)", "no attribute 'alpha'"),
        ("y = Softmax<axis=1.0>(x)", "attribute 'axis' has the wrong type"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = Softmax<axis=2>(x)", "axis 2 is out of range for 2 axes"),
        ("t = Transpose(x) y = Add(x, t)", "Add 'y': cannot broadcast an extent of 2 with one of 3"),
        ("y = Reshape(x, five)", "Reshape 'y': [2, 3] holds 6 elements but [5] holds 5"),
        ("y = Transpose<perm=[0,0]>(x)", "not a permutation"),
        ("y = Conv(x, x)", "must have at least 3 axes"),
        ('y = Einsum<equation="ij,ji">(x, x)', "axis j has extents 3 and 2"),
    ],
)
def test_malformed_graphs(body, message):
    with pytest.raises(ProgramError, match=re.escape(message)):
        load(parse(f"(float[2,3] x) => (float[] y) <int64[1] five = {{5}}> {{ {body} }}"))


def test_a_function_that_calls_itself():
    text = """(float[1] x) => (float[] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]> f (p) => (q) { q = local.f(p) }"""
    with pytest.raises(ProgramError, match="call itself"):
        load(parse(text))


def test_an_opset_that_is_too_old():
    with pytest.raises(UnsupportedError, match="Add in opset 6"):
        load(parse("(float[1] x) => (float[] y) { y = Add(x, x) }", opset=6))


@pytest.fixture
def weighted():
    """A model whose weights are large enough to be cut out before parsing."""
    model = parse("(float[1] x) => (float[] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(50_000, dtype=np.float32), "w"))
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    return model


@pytest.mark.parametrize("external", [False, True])
def test_weights_outlive_their_files(tmp_path, weighted, external):
    onnx.save(weighted, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    program = load(tmp_path / "m.onnx")
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    np.testing.assert_array_equal(run(program, x=[2]), np.arange(50_000) * 2)


def test_truncated_files(tmp_path, weighted):
    data, path = weighted.SerializeToString(), tmp_path / "m.onnx"
    for length in (0, 2, 30, 1000, 100_000, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ProgramError, match="truncated"):
            load(path)


def test_files_that_are_not_models(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        load(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(ProgramError, match="git lfs pull"):
        load(tmp_path / "m.onnx")


def test_bad_external_data(tmp_path, weighted):
    path = tmp_path / "m.onnx"
    onnx.save(weighted, path, save_as_external_data=True, location="m.data")
    skeleton = onnx.load(path, load_external_data=False)
    with pytest.raises(Error, match="pass the model's path"):
        load(skeleton)
    (tmp_path / "m.data").write_bytes(b"short")
    with pytest.raises(Error, match=r"Mul 'y': initializer 'w': .* is truncated"):
        load(path)
    (tmp_path / "m.data").unlink()
    with pytest.raises(Error, match=r"m\.data is missing"):
        load(path)
    skeleton.graph.initializer[0].external_data[0].value = "../m.data"
    path.write_bytes(skeleton.SerializeToString())
    with pytest.raises(Error, match="outside the model's folder"):
        load(path)


@pytest.mark.parametrize("shared", [[], ["m.data"], ["m.onnx", "m.data"]])
@pytest.mark.posix
def test_external_data_in_the_hugging_face_cache(tmp_path, weighted, shared):
    """Files are links to the repository's blobs, and those may be links to blobs that all repositories share."""
    repository = tmp_path / "hub/models--a--b"
    folder, own, common = repository / "snapshots/1/onnx", repository / "blobs", tmp_path / "hub/blobs/ab"
    for path in (folder, own, common):
        path.mkdir(parents=True)
    onnx.save(weighted, own / "m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (folder / name).symlink_to(f"../../../blobs/{name}")
        if name in shared:
            (own / name).rename(common / name)
            (own / name).symlink_to(f"../../blobs/ab/{name}")
    np.testing.assert_array_equal(run(load(folder / "m.onnx"), x=[2]), np.arange(50_000) * 2)
    (folder / "m.data").resolve().rename(tmp_path / "token")
    (folder / "m.data").unlink()
    (folder / "m.data").symlink_to(tmp_path / "token")
    with pytest.raises(Error, match="outside the model's folder"):
        load(folder / "m.onnx")


def test_external_data_of_no_stated_length_and_in_a_subgraph(tmp_path):
    side = "{0} = {0} () => (float[2] y) {{ y = Neg({1}) }}".format
    model = parse(
        f"(bool c, float[2] x) => (float[2] z) {{ z = If(c) <{side('then_branch', 'w')}, {side('else_branch', 'x')}> }}"
    )
    tensor = model.graph.node[0].attribute[0].g.initializer.add(name="w", dims=[2], data_type=1, data_location=1)
    tensor.external_data.add(key="location", value="w.bin")
    tensor.external_data.add(key="length", value="0")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert external_locations(tmp_path / "m.onnx") == ["w.bin"]
    np.float32([3, 4]).tofile(tmp_path / "w.bin")
    assert run(load(tmp_path / "m.onnx"), c=True, x=[0, 0]).tolist() == [-3, -4]


def test_a_later_attribute_is_accepted_only_at_its_default():
    def model(value):
        parsed = parse(f"(float[2] x, int64[1] s) => (float[2] y) {{ y = Reshape<allowzero={value}>(x, s) }}")
        parsed.opset_import[0].version = 13
        return parsed

    assert run(load(model(0)), x=[1, 2], s=[0]).tolist() == [1, 2]
    with pytest.raises(Error, match="no attribute 'allowzero'"):
        load(model(1))


def test_long_chains_of_data_and_of_shape_arithmetic():
    steps = " ".join(f"t{i + 1} = Neg(t{i}) s{i + 1} = Neg(s{i})" for i in range(2000))
    program = load(parse(f"(float[n] t0) => (float[] y) {{ s0 = Shape(t0) {steps} y = Reshape(t2000, s2000) }}"))
    assert run(program, t0=[1, 2]).tolist() == [1, 2]
