"""Kernels with every buffer against a guard page, so that a vector tail which strays ends the process.

Inputs and outputs have no slack at all. The compiler's own buffers may be read, but not written, beyond their ends.
"""

import ctypes
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from guard_pages import fenced
from random_models import RandomModel
from random_programs import RandomProgram
from support import EFFORT, TARGETS, assert_close, assert_same, guarded, onnx_model, onnx_runtime

import einfuse
from einfuse._base.limits import ALIGNMENT, SPARE_BYTES
from einfuse._tensor.interpreter import interpret

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)


def owned(size, at_end):
    """The memory, and the slack after it."""
    size = -(-size // ALIGNMENT) * ALIGNMENT
    block = fenced([size + SPARE_BYTES], np.uint8, at_end)
    return block, block[size:]


def run_fenced(module, feeds, at_end, shortfall=0):
    """Launches the kernels one by one, as the driver does, but on memory of the test's own."""
    executable = module._compiled()
    plan, inputs = executable.plan, [guarded(feeds[feed.name], at_end) for feed in executable.plan.feeds]
    sized, weights = executable.sized([array.shape for array in inputs]), executable.weights
    shapes = [(*shape[:-1], shape[-1] - shortfall) if shortfall else shape for shape in sized.result_shapes]
    outputs = {x.name: fenced(shape, x.dtype.numpy, at_end) for x, shape in zip(plan.results, shapes, strict=True)}
    constants = guarded(np.concatenate([weights, np.full(SPARE_BYTES, 255, np.uint8)]), at_end)
    temporaries = [owned(max(x.bytes.evaluate(sized.sizes.get), 0), at_end) for x in plan.temporaries]
    table = [array.ctypes.data for array in (*inputs, *outputs.values())]
    table += [constants.ctypes.data + offset for offset in plan.constants]
    table += [block.ctypes.data for block, _ in temporaries] + [sized.sizes[size] for size in plan.sizes]
    for work in sorted(sized.works, key=lambda work: work.phase):
        scratch, slack = owned(plan.calls[work.call].scratch_bytes.evaluate(sized.sizes.get), at_end)
        function, slots = executable.loaded.entries[work.call]
        assert not KERNEL(function)((ctypes.c_int64 * len(table))(*table), slots, 0, work.tasks, scratch.ctypes.data)
        assert (slack == 255).all()
    assert all((slack == 255).all() for _, slack in temporaries)
    return outputs


@pytest.mark.parametrize("seed", sorted({*range(24 * EFFORT), 181}))  # 181 has a strided window with padding
def test_a_random_program(seed):
    case = RandomProgram(seed + 4_000_000, most_stages=8)
    module = einfuse.compile(case.program, target=TARGETS[seed % len(TARGETS)], threads=2)
    for feeds in case.trials():
        for at_end in (False, True):
            assert_same(run_fenced(module, feeds, at_end), interpret(case.program, feeds), case.program)


@pytest.mark.parametrize("seed", range(100, 100 + 4 * EFFORT))
def test_a_random_network(seed):
    case = RandomModel(seed)
    feeds = case.feeds()
    module = einfuse.compile(case.model, {"x": feeds["x"].shape}, TARGETS[seed % len(TARGETS)], threads=2)
    for at_end in (False, True):
        assert_close(run_fenced(module, feeds, at_end), onnx_runtime(case.model)(feeds))


@pytest.mark.parametrize("target", TARGETS)
def test_every_length_of_tail(target):
    model = onnx_model(
        """(float[n,k] x, float[k,m] w) => (float[n,m] y, float[m,n] t) {
            p = MatMul(x, w) y = Softmax(p) t = Transpose(p) }"""
    )
    module, judge, rng = einfuse.compile(model, target=target), onnx_runtime(model), np.random.default_rng(0)
    for m in range(1, 70):
        n, k = 1 + m * 5 % 17, 1 + m * 3 % 19
        feeds = {"x": rng.standard_normal((n, k), np.float32), "w": rng.standard_normal((k, m), np.float32)}
        assert_close(run_fenced(module, feeds, at_end=True), judge(feeds))


def test_an_output_that_is_one_element_short_is_a_crash():
    script = """
import resource, einfuse, numpy, test_guard_pages
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
module = einfuse.compile(einfuse.ops.exp(einfuse.ops.input("x", [19])))
test_guard_pages.run_fenced(module, {"x": numpy.ones(19, "f")}, True, shortfall=1)"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent).returncode == -signal.SIGSEGV
