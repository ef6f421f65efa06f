"""GPU schedules on a real OpenCL driver, which in CI is PoCL. It takes about a second a kernel, so few cases run.

`EINFUSE_TEST_EFFORT=10` runs all the shared ones.
"""

import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import EFFORT, SHARED, ansor_logs, assert_close, assert_same, onnx_runtime, shared_module
from support.gpu_cases import CASES, GATHER, LOOP, normal
from support.random_programs import RandomProgram

import einfuse
from einfuse import ops
from einfuse._expr.operators import OPERATORS
from einfuse._target import opencl
from einfuse._tensor.interpreter import interpret

try:
    opencl.device()
except einfuse.Error as absence:
    if "EINFUSE_REQUIRE_OPENCL" in os.environ:
        raise
    pytest.skip(str(absence), allow_module_level=True)

compile_for_opencl = functools.partial(einfuse.compile, target="opencl")
EINSTEIN = (SHARED / "cases/einstein.jsonl").read_text("utf-8").splitlines() if SHARED.is_dir() else []
FUSION = shared_module("cases/fusion.py").CASES if SHARED.is_dir() else {}
RECORDS = [(log, at) for log, cases in ansor_logs.GPU.items() for at in range(len(cases))] if SHARED.is_dir() else []


def share_of(cases):
    return [case for place, case in enumerate(cases) if (place + 7) % 10 < EFFORT]


@pytest.mark.parametrize("name", CASES)
def test_each_rule(name):
    model, feeds, _ = CASES[name]
    assert_close(compile_for_opencl(model).run(feeds), onnx_runtime(model)(feeds))


@pytest.mark.parametrize("seed", range(6 * EFFORT))
def test_random_program(seed):
    case = RandomProgram(seed + 2_000_000, most_stages=6)
    module = compile_for_opencl(case.program)
    for feeds in case.trials():
        assert_same(module.run(feeds), interpret(case.program, feeds), str(case.program))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "float64"])
def test_every_operator_agrees_with_its_definition(dtype):
    from einfuse._base.dtypes import DType
    from einfuse._expr import build
    from einfuse._tensor.ir import Input, Output, Program, compute

    kind = DType(dtype)
    edges = [0, 1, 2, 3, 7, 63, 64, kind.highest, kind.lowest] + [-1, -2, -7] * (kind.kind != "u")
    edges += [-0.0, 0.5, -0.3, 2.5, np.nan] * kind.is_float
    feeds = dict(zip("ab", (x.ravel() for x in np.meshgrid(*[np.array(edges, kind.numpy)] * 2)), strict=True))
    inputs, outputs = tuple(Input(name, feed.shape, kind) for name, feed in feeds.items()), []
    for name, operator in OPERATORS.items():
        if (
            kind.kind in operator.kinds
            and operator.arity < 3
            and not name.startswith(("max_any", "dot_", "pack_", "round_", "unpack_"))
        ):
            operands = inputs[: operator.arity]
            stage = compute(name, inputs[0].shape, lambda at: build.apply(name, *(x[at] for x in operands)))  # noqa: B023
            outputs.append(Output(name, stage.shape, stage))
    program = Program(inputs, tuple(outputs))
    actual, expected = compile_for_opencl(program).run(feeds), interpret(program, feeds)
    for name, wanted in expected.items():
        if kind.is_float and wanted.dtype != bool:
            roundings = 2.0**-kind.precision * (2 if kind.is_half else 32)
            np.testing.assert_allclose(actual[name].astype(float), wanted.astype(float), roundings, err_msg=name)
        else:
            assert_same({name: actual[name]}, {name: wanted})


@pytest.mark.parametrize("line", share_of(EINSTEIN), ids=lambda line: json.loads(line)["name"])
def test_einstein_case(line, monkeypatch):
    monkeypatch.setattr(einfuse, "compile", compile_for_opencl)
    assert shared_module("check_einstein.py").problems(json.loads(line)) == []


@pytest.mark.parametrize("name", share_of(FUSION))
def test_fusion_case(name):
    case = FUSION[name]
    module, reference = compile_for_opencl(case.model), einfuse.compile(case.model)
    for feeds in map(case.feeds, (*case.odd, case.bench)):
        assert_close(module.run(feeds), reference.run(feeds))


@pytest.mark.parametrize(("log", "place"), share_of(RECORDS))
def test_a_record_of_ansor_for_cuda_runs(log, place):
    program, shapes, _ = ansor_logs.GPU[log][place]
    schedule = einfuse.Schedule.from_ansor(program, ansor_logs.line_of(log, place))
    feeds = {name: normal(*shape) for name, shape in shapes.items()}
    assert_close(compile_for_opencl(schedule).run(feeds), einfuse.compile(program).run(feeds))


@pytest.mark.skipif(EFFORT < 10 or not SHARED.is_dir(), reason="its kernels take minutes to build")
def test_nasnet():
    stored = np.load(SHARED / "cases/nasnet_cifar.npz")
    module = compile_for_opencl(SHARED / "cases/nasnet_cifar.onnx", {"image:0": stored["image"].shape})
    assert_close({"logits": module(stored["image"])}, {"logits": stored["logits"]})


def test_a_bad_index_is_an_error_and_the_module_goes_on():
    module, x = compile_for_opencl(GATHER), normal(4, 3)
    for table, index in ((x, 4), (x[:0], 0)):
        with pytest.raises(einfuse.Error, match="out of range, in the kernel for Gather"):
            module(table, np.array([0, index]))
    with ThreadPoolExecutor(4) as pool:
        indices = [np.arange(count) % 4 for count in range(20)]
        for index, result in zip(indices, pool.map(functools.partial(module, x), indices), strict=True):
            np.testing.assert_array_equal(result, x[index])


def test_a_size_from_data():
    np.testing.assert_array_equal(compile_for_opencl(LOOP)(np.float32([0, 2, 0, 5])), [[1, 3]])


def test_more_inputs_than_a_kernel_may_have_arguments():
    inputs = [ops.input(f"x{number}", [3]) for number in range(150)]
    module = compile_for_opencl(functools.reduce(lambda a, b: a + b, inputs))
    assert module(*(np.full(3, number, np.float32) for number in range(150))).tolist() == [sum(range(150))] * 3


def test_too_little_memory_is_an_error():
    module = compile_for_opencl(ops.input("a", ["n", 1]) + ops.input("b", [1, "n"]))
    with pytest.raises(einfuse.Error, match="bytes of memory"):
        module(np.zeros((700_000, 1), np.float32), np.zeros((1, 700_000), np.float32))


def test_a_search_records_right_schedules(tmp_path):
    model, feeds, _ = CASES["softmax"]
    shapes, records = {"x": feeds["x"].shape}, tmp_path / "tuning.jsonl"
    result = einfuse.tune(model, 0.1, records, shapes, "opencl")
    assert result.failures.keys() <= {"build timeout"}  # which a busy machine causes
    assert result.trials > sum(result.failures.values())
    module = compile_for_opencl(model, shapes, records=records)
    assert module.records.hits == 1
    assert_close(module.run(feeds), onnx_runtime(model)(feeds))


def test_the_command_line_with_and_without_a_driver(tmp_path):
    text = '- einstein_v2("y[N] +=! x[N, K]", input_dict={"x": "float32[8, 300]"})'
    command = [
        sys.executable,
        "-m",
        "einfuse",
        "bench",
        "--target",
        "opencl",
        "--seconds",
        "0.05",
        "--profile",
        "--",
        text,
    ]
    assert "in kernels" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    absent = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYOPENCL_CTX": "no such one"})
    assert absent.returncode == 1 and "no OpenCL driver" in absent.stderr and "Traceback" not in absent.stderr


def test_a_scaled_row_of_the_lowest_float_has_a_softmax():
    y = compile_for_opencl(ops.softmax(ops.input("x", [4, 64]) * 0.3))(np.full((4, 64), np.finfo("f").min))
    np.testing.assert_array_equal(y, np.float32(1 / 64))


def test_a_long_sum_does_not_drift():
    x = np.full((400_000, 40), 0.1, np.float32)
    total = compile_for_opencl(ops.einstein("y[B] +=! x[A, B]", x=ops.input("x", x.shape)))(x)
    np.testing.assert_allclose(total, 40_000, rtol=4e-6)
