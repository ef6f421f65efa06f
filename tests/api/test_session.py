"""Programs written for ONNX Runtime, run with either import."""

import ctypes
import queue
import subprocess
import sys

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


def bound(ort, source):
    """Results go to the caller's memory, and a feed is read where it lies."""
    session, x, y = ort.InferenceSession(source), X.copy(), np.zeros((3, 2), np.float32)
    binding, seen = session.io_binding(), []
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("i", ids := ort.OrtValue.ortvalue_from_numpy(np.array([0, 2])))
    binding.bind_output("b")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(binding)
        seen += [y.copy(), binding.copy_outputs_to_cpu(), binding.get_outputs()[1].data_ptr() == y.ctypes.data]
        x += 1
        ids.update_inplace(np.array([1, 0]))
    values = session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(x), "i": ids})
    seen += [(v.numpy(), v.shape(), v.data_type(), v.element_type(), v.device_name(), v.is_tensor()) for v in values]
    return repr([seen, session.run(["b"], {"x": x, "i": ids})])


def test_io_binding():
    data = onnx_model(GRAPH, w=W).SerializeToString()
    assert bound(einfuse, data) == bound(onnxruntime, data)
    binding = (session := einfuse.InferenceSession(data)).io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("i", np.array([1]))
    binding.bind_ortvalue_output("y", einfuse.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32))
    with pytest.raises(einfuse.Error, match=r"'y'"):
        session.run_with_iobinding(binding)


def test_runs_in_the_background_and_their_termination():
    session, answers, options = session_for(GRAPH, w=W), queue.Queue(), einfuse.RunOptions()
    session.run_async(["y"], {"x": X, "i": [1]}, lambda *answer: answers.put(answer), "mine", options)
    assert repr(answers.get(timeout=60)) == repr(([X @ W], "mine", ""))
    options.terminate = True
    session.run_async(["y"], {"x": X, "i": [1]}, lambda *answer: answers.put(answer), None, options)
    outputs, _, error = answers.get(timeout=60)
    assert outputs == [] and "cancelled" in error


def test_options_have_the_same_defaults():
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(einfuse, kind)(), getattr(onnxruntime, kind)()
        for name in dir(theirs):
            if name[0] != "_" and not callable(wanted := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(wanted, "value", wanted), name


def test_initializers_are_listed_and_replaced(tmp_path):
    onnx.save(
        onnx_model("(float[3,4] x, float[4,2] w) => (float[3,2] y) { y = MatMul(x, w) }", w=W), tmp_path / "m.onnx"
    )
    options = einfuse.SessionOptions()
    options.add_initializer("w", einfuse.OrtValue.ortvalue_from_numpy(-W))
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    session = einfuse.InferenceSession(tmp_path / "m.onnx", options)
    assert [(x.name, x.shape) for x in session.get_overridable_initializers()] == [("w", [4, 2])]
    assert session._model_path == str(tmp_path / "m.onnx")
    for opened in (session, onnxruntime.InferenceSession(tmp_path / "copy.onnx")):
        np.testing.assert_array_equal(opened.run(None, {"x": X})[0], X @ -W)


def test_provider_options_reach_the_compiler():
    session = session_for(GRAPH, None, [("CPUExecutionProvider", {"arena_extend_strategy": "any"})], w=W)
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    with pytest.raises(einfuse.Error, match="tpu"):
        session.set_providers(["CPUExecutionProvider"], [{"target": "tpu"}])
    session.set_providers(["CPUExecutionProvider"], [{"target": "cpu:x86-64-v2"}])
    assert session._compiled.general._executable.program.target.lanes == 4


def test_a_saved_module_is_opened_with_its_sequences(tmp_path):
    model = onnx_model(
        "(float[n] x, optional(int64[1]) i) => (seq(float[]) y, bool b)"
        "{ y = SequenceConstruct(x, x) b = OptionalHasElement(i) }"
    )
    einfuse.compile(model).save(tmp_path / "m.efm")
    seen = []
    for session in (
        einfuse.InferenceSession(tmp_path / "m.efm"),
        onnxruntime.InferenceSession(model.SerializeToString()),
    ):
        values = [(x.name, x.type) for x in session.get_inputs() + session.get_outputs()]
        seen.append(repr([values, session.run(None, {"x": X[0]})]))
    assert seen[0] == seen[1]


LIBRARY = """
import importlib.metadata, sys, numpy, onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import onnxruntime
assert onnxruntime.capi._pybind_state.InvalidArgument is InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper

onnxruntime.disable_telemetry_events()
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
session = onnxruntime.InferenceSession(sys.argv[1])
ones = numpy.ones(1, TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type))
try:
    session.run(None, {"x": ones.astype(int)})
except InvalidArgument:
    print(type(session).__module__.split(".")[0], session.run(None, {"x": ones})[0], sys.argv[2:])
sys.exit(3)
"""
WITHOUT_TOOLS = "import onnxruntime; del onnxruntime.__path__[1:-1]  # as if it were not installed\n"


@pytest.mark.parametrize("way", ["exec", "call", "late"])
def test_a_library_is_moved_onto_einfuse(way, tmp_path):
    onnx.save(onnx_model("(float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    start = {"exec": "", "call": "import einfuse; einfuse.replace_onnxruntime()\n"}
    start["late"] = "import onnxruntime\n" + start["call"]
    (tmp_path / "script.py").write_text(start[way] + WITHOUT_TOOLS + LIBRARY)
    command = [sys.executable, *["-m", "einfuse", "exec"] * (way == "exec"), "script.py", "m.onnx", "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "einfuse [-1.] ['--help']\n"), done.stderr
    assert ("already imported ONNX Runtime, and keep it: __main__" in done.stderr) == (way == "late")


def test_the_address_of_a_growing_result_is_that_of_its_elements():
    session = session_for("(float[2, p] past, float[2, 1] x) => (float[2, ?] y) { y = Concat<axis=1>(past, x) }")
    feeds = {"past": einfuse.OrtValue(X[:2]), "x": einfuse.OrtValue(X[:2, :1])}
    (value,) = session.run_with_ort_values(None, feeds)
    assert list((ctypes.c_float * 10).from_address(value.data_ptr())) == [0, 1, 2, 3, 0, 4, 5, 6, 7, 4]


@pytest.mark.parametrize("arguments", [[["CPUExecutionProvider"]], [None, ["CPUExecutionProvider"], {"a": 1}]])
def test_misplaced_options_are_refused(arguments):
    with pytest.raises(einfuse.Error, match="must be"):
        session_for(GRAPH, *arguments, w=W)
