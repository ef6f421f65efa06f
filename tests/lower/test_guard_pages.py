"""Kernels with every buffer against a guard page, so that a vector tail which strays ends the process.

Inputs and outputs have no slack at all. The compiler's own buffers may be read, but not written, beyond their ends.
"""

import signal
import subprocess
import sys

import numpy as np
import pytest
from support import EFFORT, TARGETS, TESTS, assert_close, assert_same, onnx_model, onnx_runtime
from support.guard_pages import run_fenced
from support.random_models import RandomModel
from support.random_programs import RandomProgram

import einfuse
from einfuse._tensor.interpreter import interpret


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


@pytest.mark.posix
def test_an_output_that_is_one_element_short_is_a_crash():
    script = """
import resource, einfuse, numpy, support.guard_pages
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
module = einfuse.compile(einfuse.ops.exp(einfuse.ops.input("x", [19])))
support.guard_pages.run_fenced(module, {"x": numpy.ones(19, "f")}, True, shortfall=1)"""
    assert subprocess.run([sys.executable, "-c", script], cwd=TESTS).returncode == -signal.SIGSEGV
