"""Random programs and networks through the whole default pipeline, with their feeds against guard pages."""

import itertools

import numpy as np
import pytest
from support import EFFORT, TARGETS, assert_close, assert_same, guarded_runs, onnx_runtime
from support.random_models import RandomModel
from support.random_programs import RandomProgram

import einfuse
from einfuse import ops
from einfuse._target.host import lacking
from einfuse._target.resolve import resolve_target
from einfuse._tensor.interpreter import interpret

SETTINGS = list(itertools.product(TARGETS, (1, 2, 5)))


def settings_of(seed):
    target, threads = SETTINGS[seed // 4 % len(SETTINGS)]
    return {"target": target, "threads": threads}


@pytest.mark.parametrize("seed", range(108 * EFFORT))
def test_random_program(seed):
    case = RandomProgram(seed + 1_000_000, most_stages=8)
    module = einfuse.compile(case.program, **settings_of(seed))
    for feeds in case.trials():
        expected = interpret(case.program, feeds)
        for actual in guarded_runs(module.run, feeds):
            assert_same(actual, expected, f"{case.program}\nat {[feed.shape for feed in feeds.values()]}")


@pytest.mark.parametrize("seed", range(72 * EFFORT))
def test_random_network(seed):
    case = RandomModel(seed)
    trials, is_pinned = [case.feeds(), case.feeds(), case.feeds(smallest=True)], seed % 4 < 2
    module = einfuse.compile(case.model, {"x": trials[0]["x"].shape} if is_pinned else None, **settings_of(seed))
    reference = onnx_runtime(case.model)
    for feeds in trials[:1] if is_pinned else trials:
        first, second = guarded_runs(module.run, feeds)
        assert_close(first, reference(feeds), f"{[node.op_type for node in case.model.graph.node]} {feeds['x'].shape}")
        assert_same(second, first, "a second run")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("target", "machine"), [("cpu:neoverse-n1", 183), ("cpu:x86-64-v4", 62)])
def test_another_processor_gets_code_at_once_and_runs_only_if_it_can(target, machine, seed):
    case = RandomModel(seed)
    module, feeds = einfuse.compile(case.model, target=target), case.feeds()
    assert {(kernel.binary[:4], kernel.binary[18]) for kernel in module.kernels} == {(b"\x7fELF", machine)}
    if missing := lacking(resolve_target(target)):
        with pytest.raises(einfuse.Error, match=f"compiled for a processor with {missing[0]}"):
            module.run(feeds)
    else:
        assert_close(module.run(feeds), onnx_runtime(case.model)(feeds))


@pytest.mark.parametrize("target", ["cpu:x86-64-v2", "cpu:x86-64-v3", "cpu:neoverse-n1"])
def test_half_precision_needs_no_support_library(target):
    text = """- einstein_v2("t[N] +=! x[N, K] * x[N, K]; \
              y[N, K] = x[N, K].when([x[N, K] < t[N]], t[N]) + z[K].cast(`float16`)",
              input_dict={"x": "float16[n:5, k:19]", "z": "float64[k:19]"})"""
    module = einfuse.compile(text, target=target)
    assert module.kernels
    assert not [name for kernel in module.kernels for name in (b"__extend", b"__trunc") if name in kernel.binary]


def test_a_long_chain_becomes_several_kernels_of_bounded_length():
    x = np.linspace(-2, 2, 67, dtype=np.float32)
    y, wanted = ops.input("x", ["n"]), x.astype(np.float64)
    for _ in range(400):
        y, wanted = ops.tanh(y), np.tanh(wanted)
    module = einfuse.compile(y)
    assert 2 < len(module.kernels) < 10
    assert_close({"y": module(x)}, {"y": wanted.astype(np.float32)})
