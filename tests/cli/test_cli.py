"""The command line, as a user meets it."""

import importlib.util
import json
import math
import os
import subprocess
import sys
import types

import numpy as np
import onnx
import onnx.parser
import pytest

from einfuse._cli import terminal
from einfuse._cli.main import main
from einfuse._runtime.timing import account

TEXT = """- einstein_v2("t[N, M] +=! x[N, K] * w[K, M]; y[M] >=! t[N, M]; z[N, M] = t[N, M] - y[M]",
    input_dict={"x": "float32[n:8, 24]", "w": "float32[24, 40]"})"""


@pytest.fixture
def einfuse(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder that holds `model.txt`. It returns stdout, or stderr if it must fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal, "_LONG_COMPILE", math.inf)  # or a slow machine would add lines to stderr
    (tmp_path / "model.txt").write_text(TEXT)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        out, err = capsys.readouterr()
        assert stopped.value.code == status, err
        return err if status else json.loads(out) if "--json" in line else out

    return run


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> graph {text}')


def test_a_numpy_function_is_a_model(einfuse, tmp_path):
    (tmp_path / "mine.py").write_text("def norm(x, power=2):\n    total = (x**power).sum(1)\n    return total\n")
    text = einfuse("explain mine.py:norm --shape x=4x8")
    assert "total (mine.py:2): total = (x**power).sum(1)" in text and "total += ..." in text
    np.savez("in.npz", x=np.ones((2, 3)))
    einfuse("run mine.py:norm --inputs in.npz --output out.npz")
    assert np.load("out.npz")["output0"].tolist() == [3, 3]
    assert "--shape or --inputs" in einfuse("run mine.py:norm", 1)
    assert "no function other" in einfuse("run mine.py:other", 1)


def test_strings_maps_and_sequences_go_by_their_own_names(einfuse):
    text = """<ir_version: 8, opset_import: ["": 18, "ai.onnx.ml": 2]>
    g (string[n] word, float[n, 2] x)
        => (string[n] label, string[n] same, seq(map(int64, float)) odds, seq(float) both) {
        label = ai.onnx.ml.LabelEncoder<keys_strings=["a"], values_strings=["é"], default_string="?">(word)
        same = Identity(word)  odds = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 4]>(x)
        both = SequenceConstruct(x, x) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    np.savez("in.npz", word=["b", "a"], x=np.eye(2, dtype=np.float32))
    assert "<einfuse" not in einfuse("run model.onnx --inputs in.npz --output out.npz")
    eye = [[1, 0], [0, 1]]
    want = {"label": ["?", "é"], "same": ["b", "a"], "odds": eye, "both.0": eye, "both.1": eye}
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == want
    os.rename("in.npz", "model.py")
    assert "model.py" in einfuse("run model.py", 1)


def test_run_reads_inputs_and_saves_outputs(einfuse):
    x, w = (np.random.default_rng(0).integers(5, size=shape).astype(np.float32) for shape in [(5, 24), (24, 40)])
    np.savez("in.npz", x=x, w=w)
    report = einfuse("run model.txt --inputs in.npz --output out.npz --threads 1 --json")
    want = x @ w - (x @ w).max(0)
    np.testing.assert_array_equal(np.load("out.npz")["z"], want)
    assert (report["sizes"], report["threads"], report["outputs"]["z"]["min"]) == ({"n": 5}, 1, want.min())


def test_tune_ends_with_a_table_and_its_records_serve_the_other_commands(einfuse, tmp_path):
    drawing = " --plot plot.SVG" * bool(importlib.util.find_spec("matplotlib"))
    table = einfuse(f"tune model.txt --seconds 1 --shape x=9x24 --output report.json{drawing}")
    assert "before" in table and "the whole model" in table and "in tuning.jsonl" in table
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["trials"] > 0 and 0 < report["tuned_seconds"] <= report["default_seconds"]
    assert not drawing or "<svg" in (tmp_path / "plot.SVG").read_text("utf-8")
    use = einfuse("run model.txt --shape x=9x24 --records tuning.jsonl --json")["records"]
    assert use["hits"] > 0 and not use["misses"]
    assert "for " in einfuse("explain model.txt --shape x=9x24 --records tuning.jsonl --ir loops")
    assert "0 of " in einfuse("bench model.txt --shape x=7x24 --records tuning.jsonl --seconds 0")
    assert "cannot read the records" in einfuse("run model.txt --records missing.jsonl", 1)
    assert "plot" in einfuse("tune model.txt --plot missing/plot.svg", 1)


def test_random_inputs_are_seeded_and_their_sizes_reported(einfuse):
    assert (
        einfuse("run model.txt --shape x=3x24 --json")["outputs"]
        == einfuse("run model.txt --shape x=3x24 --json")["outputs"]
    )
    out = einfuse("run model.txt")
    assert "Picked the sizes n=1" in out and "float32[1, 40]" in out and "Ran in" in out


def test_random_inputs_are_valid_ids_and_masks_at_sizes_that_the_guards_allow(einfuse):
    text = """(int64[b,s] input_ids, int64[b,s] token_type_ids, int64[b,s] attention_mask, float[100] words,
               float[1] types, float[b,c] x, float[3,2] w) => (float[b,s] y, float[b,2] z) {
        a = Gather(words, input_ids) t = Gather(types, token_type_ids) m = Cast<to=1>(attention_mask)
        u = Add(a, t) y = Div(u, m) z = MatMul(x, w) }"""
    onnx.save(graph(text), "m.onnx")
    report = einfuse("run m.onnx --json")
    assert report["sizes"] == {"b": 1, "s": 128, "b of x.0": 1, "c": 3}
    assert report["outputs"]["y"]["not_finite"] == 0


def test_outputs_that_are_empty_or_not_finite_have_a_summary(einfuse):
    onnx.save(graph("(float[n] x) => (float[n] file) { file = Div(x, x) }"), "m.onnx")
    np.savez("in.npz", x=np.float32([0, 2]))
    summary = einfuse("run m.onnx --inputs in.npz --output out.npz --json")["outputs"]["file"]
    assert (summary["mean"], summary["not_finite"], list(np.load("out.npz"))) == (1, 1, ["file"])
    assert einfuse("run m.onnx --shape x=0 --json")["outputs"]["file"]["mean"] is None
    assert einfuse("bench m.onnx --shape x=0 --profile --seconds 0 --json")["kernels"] == []


def test_a_model_whose_values_decide_its_shapes_needs_inputs(einfuse):
    onnx.save(graph("(float[2,3] x, int64[1] axes) => (float[?,?] y) { y = ReduceSum(x, axes) }"), "m.onnx")
    assert "--inputs" in einfuse("run m.onnx", status=1)
    np.savez("in.npz", x=np.ones((2, 3), np.float32), axes=[1])
    assert einfuse("run m.onnx --inputs in.npz --json")["outputs"]["y"]["mean"] == 3
    assert "sum of" in einfuse("explain m.onnx --inputs in.npz --ir imported")


def test_the_profile_has_the_kernels_that_explain_numbers(einfuse):
    report = einfuse("bench model.txt --shape x=64x24 --profile --seconds 0.01 --output saved.json --json")
    explained = einfuse("explain model.txt --shape x=64x24 --json")["kernels"]
    for key in ("kernel", "nodes", "flops", "bytes"):
        assert [kernel[key] for kernel in report["kernels"]] == [kernel[key] for kernel in explained]
    rates = [kernel["flops"] / kernel["predicted_cycles"] for kernel in report["kernels"]]
    assert 0 < max(rates) < 100
    assert report["flops"] >= 2 * 64 * 24 * 40 and 1e8 < report["fma_peak"] < 1e15
    assert all(kernel["seconds"] > 0 and kernel["share_of_bandwidth"] > 0 for kernel in report["kernels"])
    with open("saved.json") as file:
        assert json.load(file) == report
    assert "lost at barriers" in einfuse("bench model.txt --profile --seconds 0")


def test_times_and_losses_add_up_to_the_run():
    chunks = [(0, 100, 130), (1, 100, 110), (2, 140, 160), (2, 140, 160)]
    assert account(chunks, {0: 0, 1: 0, 2: 1}, threads=2) == {0: (15, 7.5), 1: (5, 2.5), 2: (20, 10)}


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("", "ends because: "),
        ("--ir imported", "output z = "),
        ("--ir rewritten --kernel 0", "sum of"),
        ("--ir loops", "launch("),
        ("--ir llvm --kernel 0", "define i32 @"),
        ("--ir asm --target cpu:neoverse-n1", "fmla"),
        ("--ir asm --target cpu:haswell", "%ymm"),
    ],
)
def test_explain_prints_each_form(einfuse, options, wanted):
    assert wanted in einfuse(f"explain model.txt --shape x=8x24 {options}")


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("run absent.onnx", "cannot read absent.onnx"),
        ("run model.txt --shape x", "NAME=1x3x224x224"),
        ("run model.txt --shape q=1x2", "the inputs are"),
        ("run model.txt --inputs absent.npz", "absent.npz"),
        ("run model.txt --inputs model.txt", "not an .npz file"),
        ("run model.txt --inputs partial.npz", "lacks the input 'w'"),
        ("run model.txt --output absent/out.npz", "out.npz"),
        ("bench model.txt --threads 0", "threads must be"),
        ("bench model.txt --target tpu", "not supported"),
        ("explain model.txt --kernel 99", "no kernel 99"),
        ("run hf:owner/model.onnx", "hf:OWNER/REPO"),
    ],
)
def test_a_refusal_is_one_message(einfuse, line, wanted):
    np.savez("partial.npz", x=np.zeros((1, 24), np.float32))
    (message,) = einfuse(line, status=1).splitlines()
    assert message.startswith("einfuse: ") and wanted in message


def test_a_refusal_ends_the_process_without_a_traceback(tmp_path):
    done = subprocess.run([sys.executable, "-m", "einfuse", "run", tmp_path / "a.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize("command", ["run", "explain", "explain --ir imported", "bench --profile --seconds 0"])
def test_names_are_printed_as_text(einfuse, command):
    model, name = graph("(float[n] x) => (float[n] y) { y = Exp(x) }"), "[/b]\x1b[2J:smile:"
    (node,), (feed,) = model.graph.node, model.graph.input
    node.name = node.output[0] = model.graph.output[0].name = feed.type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, "m.onnx")
    out = einfuse(f"{command} m.onnx")
    assert "\x1b" not in out and out.count(r"[/b]\x1b[2J:smile:") >= 2
    node.op_type = name
    onnx.save(model, "m.onnx")
    assert "\x1b" not in einfuse(f"{command} m.onnx", status=1)


def test_a_long_compile_reports_progress_on_stderr(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(terminal, "_LONG_COMPILE", 0)
    monkeypatch.setenv("EINFUSE_CACHE", str(tmp_path))
    with pytest.raises(SystemExit):
        main(["run", "--json", "--", TEXT])
    out, err = capsys.readouterr()
    assert "compiling: fusing" in err and "z" in json.loads(out)["outputs"]


def test_a_hub_model_is_fetched_with_its_external_data(einfuse, monkeypatch, tmp_path):
    model, asked = graph("(float[4] x) => (float[4] y) { y = Mul(x, w) }"), []
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(4, np.float32), "w"))
    (tmp_path / "onnx").mkdir()
    onnx.save(model, "onnx/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)

    def download(repo, file):
        asked.append((repo, file))
        (tmp_path / file).stat()
        return str(tmp_path / file)

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download))
    assert einfuse("run hf:owner/repo/onnx/m.onnx --json")["outputs"]["y"]["max"] == 0
    assert asked == [("owner/repo", "onnx/m.onnx"), ("owner/repo", "onnx/m.data")]
    assert "cannot download absent.onnx from owner/repo" in einfuse("run hf:owner/repo/absent.onnx", status=1)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "the extra `hub`" in einfuse("run hf:owner/repo/onnx/m.onnx", status=1)


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx --output m.onnx",
        "run m.onnx --output link.npz",
        "run m.onnx --inputs in.npz --output ./in.npz",
        "bench m.onnx --output model.weights",
        "bench m.onnx --records r.jsonl --output r.jsonl",
        "explain m.onnx --html hard.html",
        "export m.onnx --output .",
        "tune m.onnx --records m.onnx",
        "tune m.onnx --records new.jsonl --output new.jsonl",
    ],
)
def test_no_command_overwrites_what_it_reads(einfuse, line, tmp_path):
    model = graph("(float[2] x) => (float[2] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="model.weights", size_threshold=0)
    np.savez("in.npz", x=np.float32([1, 2]))
    (tmp_path / "r.jsonl").touch()
    (os.symlink if os.name == "posix" else os.link)("m.onnx", "link.npz")
    (tmp_path / "hard.html").hardlink_to("m.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "would destroy" in einfuse(line, status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
