"""CUDA kernels compile without a GPU. They run on one if it is there, and else under a simulated driver."""

import gc
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from support import EFFORT, SHARED, ansor_logs, assert_close, assert_same, onnx_model, onnx_runtime, shared_module
from support.gpu_cases import CASES, GATHER, LOOP, normal
from support.gpu_model import compile_with_functions
from support.random_programs import RandomProgram

import einfuse
from einfuse import ops
from einfuse._backends.gpu.emit.nvrtc import assemble
from einfuse._runtime.gpu.arrays import DeviceArray, _contents
from einfuse._target import cuda
from einfuse._tensor.interpreter import interpret

pytest.importorskip("cuda.bindings")
try:
    HAS_GPU = bool(cuda.present())
except einfuse.Error:
    HAS_GPU = False

on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
without_a_gpu = pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
EINSTEIN = (
    list(map(json.loads, (SHARED / "cases/einstein.jsonl").read_text("utf-8").splitlines())) if SHARED.is_dir() else []
)
FUSION = shared_module("cases/fusion.py").CASES if SHARED.is_dir() else {}
SOURCES = {name: case[0] for name, case in CASES.items()} | {name: case.model for name, case in FUSION.items()}
SOURCES |= {
    case["name"]: case["text"] for at, case in enumerate(EINSTEIN) if "refused" not in case and at % 10 < EFFORT
}
BRANCHES = onnx_model(
    """(float[n,8] x) => (float[n,8] y) {
        a = MatMul(x, u) b = Softmax<axis=0>(x) c = Transpose(a) d = MatMul(c, b) y = MatMul(x, d) }""",
    u=normal(8, 8),
)


@pytest.fixture
def device(monkeypatch):
    """`compile` builds for the GPU, or for `driver` if that stands in for it."""
    if HAS_GPU:
        yield SimpleNamespace(driver=None, compile=lambda source: einfuse.compile(source, target="cuda"))
        return
    from support.simulated_cuda import SimulatedDriver

    driver = SimulatedDriver(monkeypatch)

    def compile_simulated(source):
        module, functions = compile_with_functions(source, target="cuda", assemble=True)
        driver.functions |= functions
        return module

    yield SimpleNamespace(driver=driver, compile=compile_simulated)
    gc.collect()
    cuda._device.cache_clear()
    cuda._primary_context.cache_clear()


def on_device(array):
    from einfuse._base.dtypes import DType
    from einfuse._runtime.gpu.cuda_objects import allocate

    with cuda.context():
        memory = allocate(array.nbytes)
        cuda.call("cuMemcpyHtoD", memory.handle, array.ctypes.data, array.nbytes)
    return DeviceArray(memory.handle, array.shape, DType.of(array.dtype), memory, None)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_default_schedules_compile_and_do_not_spill(name, architecture):
    codes = einfuse.compile(SOURCES[name], target=f"cuda:{architecture}")._executable.program.codes
    assert [(code.binary[:4], code.device.spilled_bytes) for code in codes] == [(b"\x7fELF", 0)] * len(codes)


@ansor_logs.needs_logs
@ansor_logs.lines_of(ansor_logs.GPU)
def test_a_record_of_ansor_compiles(log, place):
    program, shapes, _ = ansor_logs.GPU[log][place]
    schedule = einfuse.Schedule.from_ansor(program, ansor_logs.line_of(log, place))
    module = einfuse.compile(schedule, target="cuda" if HAS_GPU else "cuda:sm_90")
    assert "__global__" in module.kernels[0].source and module.kernels[0].binary[:4] == b"\x7fELF"
    if HAS_GPU:
        feeds = {name: normal(*shape) for name, shape in shapes.items()}
        assert_close(module.run(feeds), einfuse.compile(program).run(feeds))


@without_a_gpu
@pytest.mark.parametrize("target", ["cuda", "cuda:sm_90"])
def test_without_a_driver_only_running_fails(target):
    module = einfuse.compile(GATHER, target=target)
    with pytest.raises(einfuse.Error, match=r"no NVIDIA driver|finds no GPU"):
        module(normal(2, 3), np.array([0]))


def test_an_unknown_architecture_is_refused():
    with pytest.raises(einfuse.Error, match="unknown CUDA architecture 'sm_9'"):
        einfuse.compile(GATHER, target="cuda:sm_9")


@on_a_gpu
@pytest.mark.parametrize("name", [*CASES, *FUSION])
def test_results_on_the_gpu(name):
    trials = [CASES[name][1]] if name in CASES else map(FUSION[name].feeds, (*FUSION[name].odd, FUSION[name].bench))
    module, reference = (einfuse.compile(SOURCES[name], target=target) for target in ("cuda", "cpu"))
    for feeds in trials:
        assert_close(module.run(feeds), reference.run(feeds))


@on_a_gpu
@pytest.mark.parametrize("seed", range(30 * EFFORT))
def test_random_programs_on_the_gpu(seed):
    case = RandomProgram(seed, most_stages=8)
    module = einfuse.compile(case.program, target="cuda")
    for feeds in case.trials():
        assert_same(module.run(feeds), interpret(case.program, feeds))


@on_a_gpu
def test_tensors_of_pytorch_on_its_stream():
    torch = pytest.importorskip("torch")
    module, stream = einfuse.compile(ops.input("x", ["n", 8]) * 2, target="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.randn(1 << 20, 8, device="cuda")
        for view in (x, x[::2], x.view(-1)[1:-7].view(-1, 8)):
            y = module(view, stream=stream)
            assert torch.equal(torch.from_dlpack(y).cuda(), view * 2)


def test_a_run_is_one_graph_for_each_shape(device):
    module, reference = device.compile(BRANCHES), onnx_runtime(BRANCHES)
    for rows in (5, 5, 40, 5, 0):
        feeds = {"x": normal(rows, 8)}
        assert_close(module.run(feeds), reference(feeds))
    if device.driver:
        calls = device.driver.calls
        assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"], calls["cuMemcpyHtoD"]) == (5, 0, 1)


def test_arrays_on_the_device_are_not_copied(device):
    module, reference, inputs = device.compile(BRANCHES), onnx_runtime(BRANCHES), [normal(6, 8) for _ in range(3)]
    results = [module(on_device(x)) for x in inputs]
    again = module(results[0])
    if device.driver:
        assert not device.driver.calls["cuMemcpyHtoDAsync"] + device.driver.calls["cuStreamSynchronize"]
    for x, y in zip([*inputs, np.asarray(results[0])], [*results, again], strict=True):
        assert_close({"y": np.asarray(y)}, reference({"x": x}))
    capsule = again.__dlpack__(stream=1)
    tensor = _contents(capsule, b"dltensor").contents
    assert (tensor.data, tensor.device_type, tensor.code, tensor.bits) == (again._address, 2, 2, 32)
    assert tensor.shape[: tensor.ndim] == [6, 8]
    with pytest.raises(einfuse.Error, match="its type is int32"):
        module(on_device(np.zeros((6, 8), np.int32)))


@without_a_gpu
def test_runs_on_other_streams_wait_for_the_arena_and_for_their_feeds(device):
    module, reference, x = device.compile(BRANCHES), onnx_runtime(BRANCHES), normal(6, 8)
    first = module(on_device(x), stream=7)
    second = device.compile(BRANCHES).run({"x": first}, stream=SimpleNamespace(cuda_stream=8))["y"]
    third = module(on_device(-x), stream=9)
    del first
    assert_close({"y": np.asarray(third)}, reference({"x": -x}))
    assert_close({"y": np.asarray(second)}, reference({"x": reference({"x": x})["y"]}))


def test_an_array_with_strides_or_an_offset_is_read_rightly(device):
    module, x = device.compile(ops.input("x", ["n", "m"]) * 2), normal(6, 8)

    def view(change):
        capsule = on_device(x).__dlpack__()
        change(_contents(capsule, b"dltensor").contents)
        return SimpleNamespace(__dlpack__=lambda stream: capsule, __dlpack_device__=lambda: (2, 0))

    def narrow(tensor):
        tensor.shape[0], tensor.shape[1], tensor.byte_offset = 5, 3, 4
        tensor.strides[0], tensor.strides[1] = 8, 2

    np.testing.assert_array_equal(module(view(narrow)), x[:5, 1:7:2] * 2)


def test_faults_are_errors_and_everything_is_freed(device):
    module, x = device.compile(GATHER), normal(4, 3)
    with pytest.raises(einfuse.Error, match="out of range"):
        module(on_device(x), np.array([4]))
    np.testing.assert_array_equal(module(x, np.array([3, -1])), x[[3, 3]])
    outer = device.compile(ops.input("a", ["n", 1]) + ops.input("b", [1, "n"]))
    with pytest.raises(einfuse.Error, match="too little free memory"):
        outer(np.zeros((700_000, 1), np.float32), np.zeros((1, 700_000), np.float32))
    del module, outer
    gc.collect()
    assert not device.driver or not device.driver.blocks


def test_a_size_from_data_and_timings(device):
    module = device.compile(LOOP)
    np.testing.assert_array_equal(module(on_device(np.float32([0, 2, 0, 5]))), [[1, 3]])
    timings = module._executable.trace([np.float32([1, 0])]).timings
    assert timings and all(start <= end for _, start, end in timings)
    assert not device.driver or not device.driver.calls["cuLaunchKernel"]


def test_no_load_moves_above_the_barrier_after_another_threads_store():
    model = onnx_model(
        "(float[4,8192] x) => (float[4,8192] y, float[4,1] u) { u = ReduceMean(x, axes) y = Sub(x, u) }",
        axes=np.array([1]),
    )
    (kernel,) = einfuse.compile(model, target="cuda:sm_90").kernels
    parts = assemble(kernel.source, "sm_90").ptx.split("bar.sync")
    (stored,) = {at for part in parts[:-1] for at in re.findall(r"st\.global\.[fb]32\s+(\[.*?\])", part)}
    loads = [bool(re.search(rf"ld\.global\.[fb]32\s+%\w+, {re.escape(stored)}", part)) for part in parts]
    assert loads[-1] and not any(loads[:-1])


def test_a_scaled_score_is_rounded_before_its_maximum_is_taken_from_it():
    """Fused with the difference, the product would exceed its own maximum, and the exponential overflow."""
    model = onnx_model("(float[4,64] x) => (float[4,64] y) { s = Mul(x, c) y = Softmax(s) }", c=np.float32(0.3))
    for kernel in einfuse.compile(model, target="cuda:sm_90").kernels:
        ptx = assemble(kernel.source, "sm_90").ptx
        assert "sub.rn.f32" in ptx and not re.search(r"\t(mul|sub)\.f32", ptx)  # only unmarked ones may be fused
