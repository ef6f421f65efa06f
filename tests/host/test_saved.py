"""`Module.save` and `einfuse.load`."""

import copy
import json
import os
import pickle
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support import DOCS, EFFORT, assert_same, onnx_model
from support.random_models import RandomModel
from support.random_programs import RandomProgram

import einfuse
from einfuse._target.cpu import NAMED
from einfuse._target.host import lacking

X, W = np.arange(12, dtype=np.float32).reshape(3, 4), np.arange(8, dtype=np.float32).reshape(4, 2)
PRODUCT = onnx_model("(float[n,4] x) => (float[n,2] y) { y = MatMul(x, w) }", w=W)
# The files `format_*.efm` were written for cpu:x86-64-v2, each by the first release of its format: those named plain
# from `PRODUCT`, that named state from `GROWING`, and the others from `EVERY_STEP`. They must never be written again.
GOLDEN = Path(__file__).parent
GROWING = onnx_model("(float[2,t] x, float[2,p] k) => (float[2,?] k2) { k2 = Concat<axis=1>(k, x) }")
EVERY_STEP = onnx_model(
    """(float[n,4] x, int64 trips, bool negate) => (float[?,?,2] sums, int64[1,?] places, float[n,2] y, float[3] noise)
    <int64[1] all = {-1}> {
        p = MatMul(x, w)
        last, sums = Loop(trips, , p) <body = step (int64 i, bool c, float[?,2] s)
            => (bool d, float[?,2] t, float[?,2] u) { d = Identity(c) t = Add(s, p) u = Neg(t) }>
        flat = Reshape(x, all) places = NonZero(flat)
        y = If(negate) <then_branch = a () => (float[?,2] m) { m = Neg(last) },
                        else_branch = b () => (float[?,2] k) { k = Abs(last) }>
        noise = RandomUniform<shape = [3], seed = 1.0>() }""",
    w=W,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.efm"


def reloaded(module, path):
    module.save(path)
    return einfuse.load(path)


@pytest.mark.parametrize("seed", range(8 * EFFORT))
def test_a_random_program_gives_the_same_bits(seed, path):
    case = RandomProgram(seed + 2_000_000, most_stages=8)
    module = einfuse.compile(case.program, threads=1 + seed % 3)
    loaded = reloaded(module, path)
    for feeds in case.trials():
        assert_same(loaded.run(feeds), module.run(feeds), case.program)


@pytest.mark.parametrize("seed", range(2, 2 + 2 * EFFORT))
def test_a_random_network_keeps_its_results_its_kernels_and_its_file(seed, path):
    case = RandomModel(seed)
    module = einfuse.compile(case.model, threads=1)
    loaded, first = reloaded(module, path), path.read_bytes()
    for feeds in (case.feeds(), case.feeds(smallest=True)):
        assert_same(loaded.run(feeds), module.run(feeds))
    for ours, theirs in zip(loaded.kernels, module.kernels, strict=True):
        assert (ours.schedule, ours.source, ours.binary) == (theirs.schedule, theirs.source, theirs.binary)
    loaded.save(path)
    assert path.read_bytes() == first


def check_every_step(module):
    results = module.run({"x": X, "trips": 2, "negate": True})
    np.testing.assert_array_equal(results["sums"], [-2 * X @ W, -3 * X @ W])
    np.testing.assert_array_equal(results["places"], [range(1, 12)])
    np.testing.assert_array_equal(results["y"], -3 * X @ W)
    assert len(set(results["noise"])) == 3 and all(0 <= value < 1 for value in results["noise"])
    np.testing.assert_array_equal(module(-X[:2], 0, False)[2], X[:2] @ W)
    with pytest.raises(einfuse.Error, match=r"'x' must be float32\[n, 4\]"):
        module(X.T, 1, True)


def test_branches_loops_sizes_from_data_and_random_numbers(path):
    check_every_step(reloaded(einfuse.compile(EVERY_STEP), path))


@pytest.mark.skipif(bool(lacking(NAMED["x86-64-v2"])), reason="it holds code for x86-64")
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_in_each_format_still_runs_and_can_be_saved_again(version, path):
    check_every_step(module := einfuse.load(GOLDEN / f"format_{version}.efm"))
    check_every_step(reloaded(module, path))
    np.testing.assert_array_equal(einfuse.load(GOLDEN / f"format_{version}_plain.efm")(X), X @ W)


@pytest.mark.skipif(bool(lacking(NAMED["x86-64-v2"])), reason="it holds code for x86-64")
def test_a_file_with_state_still_grows_in_place():
    module = einfuse.load(GOLDEN / "format_2_state.efm")
    first = module(X[:2, :3], X[:2, :0])
    second = module(X[:2, 3:], first)
    assert np.shares_memory(second, first)
    np.testing.assert_array_equal(second, X[:2])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_module_can_be_copied_and_pickled(duplicate):
    check_every_step(duplicate(einfuse.compile(EVERY_STEP)))
    by_value = einfuse.compile(onnx_model("(float[n,m] x, int64[1] s) => (float[?,?] y) { y = ReduceSum(x, s) }"))
    np.testing.assert_array_equal(duplicate(by_value)(X, [1]), X.sum(1, keepdims=True))


def test_a_feed_for_a_default_that_was_compiled_in_is_refused(path):
    model = onnx_model("(float[n,4] x, float[4,2] w) => (float[n,2] y) { y = MatMul(x, w) }", w=W)
    with pytest.raises(einfuse.Error, match="'w' was compiled with its default"):
        reloaded(einfuse.compile(model), path).run({"x": X, "w": -W})


def test_guards_and_the_workspace_are_kept(path):
    text = '- einstein_v2("s[N] +=! x[N, K]; y[N, K] = x[N, K] - s[3]", input_dict={"x": "float32[n:8, 300]"})'
    with pytest.raises(einfuse.Error, match=r"x is \[2, 300\]"):
        reloaded(einfuse.compile(text), path)(np.ones((2, 300), np.float32))
    module = einfuse.compile(text.replace("s[3]", "s[7 - N]"), {"x": (8, 300)})
    assert reloaded(module, path).workspace_bytes == module.workspace_bytes > 0


@pytest.mark.linux
def test_loading_needs_no_compiler_and_maps_the_weights(path):
    einfuse.compile(PRODUCT).save(path)
    script = f"""
import sys, einfuse, llvmlite.binding as llvm
llvm.parse_assembly = None
module = einfuse.load({str(path)!r})
print(module([[1, 1, 1, 1]]).tolist(), {str(path)!r} in open("/proc/self/maps").read())
print([name for name in ("onnx", "einfuse._lower", "einfuse._backends") if name in sys.modules])"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        env=os.environ | {"EINFUSE_CACHE": str(path.parent)},
    )
    assert done.stdout == "[[12.0, 16.0]] True\n[]\n", done.stderr


def test_saving_over_a_file_leaves_a_module_loaded_from_it_alone(path):
    before = reloaded(einfuse.compile(PRODUCT), path)
    after = reloaded(einfuse.compile(onnx_model("(float[n,4] x) => (float[n,2] y) { y = MatMul(x, w) }", w=-W)), path)
    np.testing.assert_array_equal(before(X), X @ W)
    np.testing.assert_array_equal(after(X), X @ -W)


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    path.write_text("old")
    module = einfuse.compile(PRODUCT)
    with pytest.raises(einfuse.Error, match=r"cannot write .*absent"):
        module.save(path.parent / "absent" / "model.efm")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(einfuse.Error, match="No space left"):
        module.save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("target", ["cpu:neoverse-n1", "cpu:x86-64-v4", "cpu:x86-64-v2"])
def test_a_processor_that_lacks_the_instructions_is_told_so(target, path):
    einfuse.compile(PRODUCT, target=target).save(path)
    if missing := lacking(NAMED[target.removeprefix("cpu:")]):
        with pytest.raises(einfuse.Error, match=f"compiled for a processor with {missing[0]}"):
            einfuse.load(path)
    else:
        np.testing.assert_array_equal(einfuse.load(path)(X), X @ W)


def test_damage_anywhere_is_found(path):
    einfuse.compile(PRODUCT).save(path)
    data = path.read_bytes()
    for place in [*range(80), *range(80, len(data), 97), len(data) - 1]:
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :], data + b"\0"):
            path.write_bytes(damaged)
            with pytest.raises(einfuse.Error, match=r"truncated|damaged|not a saved module|is in format"):
                einfuse.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PRODUCT.SerializeToString(), "not a saved module"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\x89einfuse\r\n\x1a\n\3\0\0\0" + bytes(99), "is in format 3.* upgrade"),
    ],
    ids=["onnx", "lfs", "newer"],
)
def test_other_files_are_named_for_what_they_are(content, message, path):
    path.write_bytes(content)
    with pytest.raises(einfuse.Error, match=message):
        einfuse.load(path)


def test_what_cannot_be_saved_or_loaded_is_refused(path):
    with pytest.raises(einfuse.Error, match="cannot read"):
        einfuse.load(path)
    with pytest.raises(einfuse.Error, match="not a int"):
        einfuse.load(0)
    with pytest.raises(einfuse.Error, match=r"einfuse\.load"):
        einfuse.compile(path)
    module = einfuse.compile(onnx_model("(float[n,m] x, int64[1] s) => (float[?,?] y) { y = ReduceSum(x, s) }"))
    with pytest.raises(einfuse.Error, match="decide its shapes"):
        module.save(path)


def test_a_module_for_a_gpu_is_refused(path):
    with pytest.raises(einfuse.Error, match="only a module for a CPU"):
        einfuse.compile(PRODUCT, target="opencl").save(path)


def keys_in(value):
    if isinstance(value, dict):
        return {*value, *filter(None, [value.get("step")])}.union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def test_the_file_is_as_the_manual_specifies(path):
    einfuse.compile(EVERY_STEP).save(path)
    data, manual = path.read_bytes(), (DOCS / "saved-format.md").read_text("utf-8")
    magic, version, checksum, text, code, weights = struct.unpack_from("<12sI16sQQQ", data)
    assert (magic, version, checksum) == (b"\x89einfuse\r\n\x1a\n", 2, xxhash.xxh3_128_digest(data[32:]))
    assert len(data) == -(-(56 + text + code) // 64) * 64 + weights + 1024
    assert keys_in(json.loads(data[56 : 56 + text])) <= set(re.findall(r"`(\w+)`", manual))
