"""Programs written for ONNX Runtime, run with either import."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support import onnx_model

import einfuse

X, W = np.arange(12, dtype=np.float32).reshape(3, 4), np.arange(8, dtype=np.float32).reshape(4, 2)
GRAPH = "(float[batch, 4] x, int64[?] i) => (float[batch, ?] y, bool[?] b) { y = MatMul(x, w) b = Cast<to=9>(i) }"


def program(ort, source):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ort.set_default_logger_severity(3)
    providers = [name for name in ort.get_available_providers() if ort.get_device() in name]
    session = ort.InferenceSession(source, sess_options=options, providers=providers)
    feeds = {session.get_inputs()[0].name: X, "i": [0, 2]}
    runs = [session.run(names, feeds) for names in (None, [], ["b", "y"])]
    runs.append(session.run(output_names=["y"], input_feed=feeds | {"x": X[:1]}, run_options=ort.RunOptions()))
    values = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    about = session.get_modelmeta()
    return repr([runs, values, session.get_providers(), about.graph_name, about.custom_metadata_map])


@pytest.mark.parametrize("form", ["path", "text", "bytes", "other name", "external data"])
def test_changing_the_import_is_enough(form, tmp_path):
    model, path = onnx_model(GRAPH, w=W), tmp_path / ("model.bin" if form == "other name" else "model.onnx")
    onnx.helper.set_model_props(model, {"names": "cat dog"})
    onnx.save(model, path, save_as_external_data=form == "external data", size_threshold=0)
    source = {"text": str(path), "bytes": path.read_bytes()}.get(form, path)
    assert program(einfuse, source) == program(onnxruntime, source)


def session_for(graph, *args, **weights):
    return einfuse.InferenceSession(onnx_model(graph, **weights).SerializeToString(), *args)


@pytest.mark.parametrize(
    ("graph", "shapes"),
    [
        ("(float[] a) => (float[] y) { y = Relu(a) }", [[(3,)], [(2, 2)]]),
        ("(float[n, m] a) => (float[] y) { y = Squeeze(a) }", [[(2, 3)], [(1, 3)]]),
        (
            "(int64[n] a, float[2, 2] b) => (float[] y) { s = Shape(a) y = ReduceSum(b, s) }",
            [[(0,), (2, 2)], [(1,), (2, 2)]],
        ),
        ("(float[n] a, float[n] b) => (float[] y) { y = Concat<axis=0>(a, b) }", [[(2,), (2,)], [(1,), (3,)]]),
    ],
    ids=["no rank", "a size decides the rank", "a size gives an axis", "one name for two sizes"],
)
def test_models_that_one_compile_cannot_serve(graph, shapes):
    data = onnx_model(graph).SerializeToString()
    ours, theirs = einfuse.InferenceSession(data), onnxruntime.InferenceSession(data)
    for call in shapes * 2:
        pairs = zip(ours.get_inputs(), call, strict=True)
        feeds = {x.name: np.ones(shape, "int64" if "int" in x.type else "float32") for x, shape in pairs}
        assert repr(ours.run(None, feeds)) == repr(theirs.run(None, feeds))


def test_a_free_dimension_can_be_fixed():
    options = einfuse.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 3)
    session = session_for(GRAPH, options, w=W)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == ([3, 4], [3, 2])


def test_another_provider_gives_a_warning_and_the_cpu():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = session_for(GRAPH, None, [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"], w=W)
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["z"], {"x": X, "i": [1]}, "no output 'z'"),
        (None, {"x": X}, r"inputs are \['x', 'i'\]"),
        (None, {"x": X, "i": [1], "w": W}, r"feeds are \['x', 'i', 'w'\]"),
        (None, {"x": X.T, "i": [1]}, r"input 'x' .*\[4, 3\]"),
        (None, {"x": X.astype(float), "i": [1]}, "float64"),
    ],
)
def test_bad_calls_are_refused(names, feeds, message):
    with pytest.raises(einfuse.Error, match=message):
        session_for(GRAPH, w=W).run(names, feeds)


def test_bad_models_are_refused_at_once(tmp_path):
    unknown = onnx_model("(float[n] x) => (float[n] y) { y = local.Magic(x) }").SerializeToString()
    for source, message in (
        (unknown, "Magic"),
        (b"\xff" * 9, "not an ONNX model"),
        (tmp_path / "no.onnx", "cannot read"),
    ):
        with pytest.raises(einfuse.Error, match=message):
            einfuse.InferenceSession(source)
