"""What several test modules share. `EINFUSE_TEST_EFFORT=10` runs ten times as many random cases."""

import ctypes
import importlib.util
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import onnx.parser

from einfuse._backends.interface import Variant
from einfuse._build import pipeline
from einfuse._build.kernels import compile_variant
from einfuse._build.link import link_program
from einfuse._build.settings import Settings
from einfuse._host.executable import Executable
from einfuse._rewrite.views import compose_views
from einfuse._target.host import lacking
from einfuse._target.resolve import resolve_target

TESTS = Path(__file__).resolve().parents[1]
DOCS = TESTS.parent / "docs"
SHARED = TESTS.parents[1] / "shared"
EFFORT = int(os.environ.get("EINFUSE_TEST_EFFORT", "1"))
TARGETS = [name for name in ("cpu", "cpu:x86-64-v3", "cpu:x86-64-v2") if not lacking(resolve_target(name))]


def compile_scheduled(program, schedule, target="cpu", threads=2, rewrite=True):
    """A function from feeds to outputs, whose kernels run the steps that `schedule(kernel)` gives.

    Without `rewrite`, the program is only put in normal form, so its elementwise stages are left to the schedule.
    """
    settings = Settings(resolve_target(target) if isinstance(target, str) else target, threads)
    normal = pipeline.rewrite(program, settings) if rewrite else compose_views(program)
    fused, instances = pipeline.fuse(normal, settings)
    kernels = dict.fromkeys(instance.kernel for instance in instances)
    compiled = {x: [compile_variant(x, Variant(tuple(schedule(x))), settings.target)] for x in kernels}
    executable = Executable(*link_program(fused, instances, compiled, settings.target, threads))

    def run(feeds):
        results = executable.run([feeds[feed.name] for feed in executable.program.feeds])
        return dict(zip(executable.result_names, results, strict=True))

    return run


def protect(address, size, access):
    address, size = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if os.name == "posix":
        assert ctypes.CDLL(None).mprotect(address, size, {"": 0, "r": 1, "rw": 3}[access]) == 0
    elif size.value:
        before = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, {"": 1, "r": 2, "rw": 4}[access], before)


def guarded(array, at_end):
    """A read-only copy that starts or ends at a page which cannot be touched, so a stray access is a crash."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    start = page + (inner - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, block, start)
    copy[...] = array
    copy.flags.writeable = False
    protect(block.ctypes.data, block.size, "")
    protect(block.ctypes.data + page, inner, "r")
    return copy


def guarded_runs(run, feeds):
    """The outputs with the feeds against a guard page at their start, and then at their end."""
    for at_end in (False, True):
        yield run({name: guarded(feed, at_end) for name, feed in feeds.items()})


def assert_same(actual, expected, context=""):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], f"{name} of\n{context}", strict=True)


def assert_close(actual, expected, context=""):
    """Floats agree within 1e-4 of the output's largest value, or 2e-3 for float16; all else exactly."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        if wanted.dtype.kind != "f":
            assert_same({name: actual[name]}, {name: wanted}, context)
            continue
        share = 2e-3 if wanted.dtype == np.float16 else 1e-4
        atol = share * float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(actual[name], wanted, 0, atol, err_msg=f"{name} of\n{context}", strict=True)


def onnx_model(graph, functions="", **weights):
    """A model from the text of its graph."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18, "local": 1]> main {graph} {functions}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def onnx_runtime(model):
    """A function from feeds to what ONNX Runtime computes with its optimisations off."""
    import onnxruntime  # late, since it crashes under QEMU for AArch64

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in model.graph.output]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def shared_module(path):
    spec = importlib.util.spec_from_file_location(f"shared_{Path(path).stem}", SHARED / path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
