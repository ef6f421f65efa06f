"""GPU schedules in the loop interpreter, which needs no device and also finds races."""

import random
from collections import Counter
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import EFFORT, SHARED, assert_close, assert_same, onnx_runtime, shared_module
from support.gpu_cases import CASES, GATHER, normal
from support.gpu_model import compile_with_functions, launch, modelled
from support.random_models import RandomModel
from support.random_programs import RandomProgram
from support.random_schedules import RandomGpuSchedules

import einfuse
from einfuse import ops
from einfuse._base.errors import CompilerError
from einfuse._loops import ir
from einfuse._search.gpu_rules import GpuRules
from einfuse._search.task import Task
from einfuse._target.gpu import cuda
from einfuse._tensor.interpreter import interpret

FUSION = shared_module("cases/fusion.py").CASES if SHARED.is_dir() else {}
MATMUL = (
    '- einstein_v2("y[N, M] +=! a[N, K] * b[K, M]", input_dict={"a": "float32[64, 2048]", "b": "float32[2048, 96]"})'
)


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_75"])
@pytest.mark.parametrize("name", CASES)
def test_each_rule(name, target):
    model, feeds, sign = CASES[name]
    run = modelled(model, target=target)
    assert_close(run(feeds), onnx_runtime(model)(feeds))
    assert sign in "".join(kernel.schedule for kernel in run.module.kernels)


@pytest.mark.parametrize(
    ("name", "launches"),
    [("attention", 1), ("long attention", 1), ("average pool", 1), ("softmax", 1), ("long sum", 2)],
)
def test_launches(name, launches):
    assert len(modelled(CASES[name][0]).module.kernels) == launches


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(16, 16, 8), (45, 70, 24), (130, 33, 67)])
def test_halves_use_tensor_cores(shape, dtype):
    m, k, n = shape
    a, b = (np.random.default_rng(0).integers(-2, 3, sides).astype(dtype) for sides in ((m, k), (k, n)))
    run = modelled(ops.input("a", ["m", k], dtype) @ b)
    assert "mma.sync" in run.module.kernels[0].source
    assert_same(run({"a": a}), {"output0": (a.astype(float) @ b.astype(float)).astype(dtype)})


@pytest.mark.parametrize("name", FUSION)
def test_fusion_case(name):
    case = FUSION[name]
    run, reference = modelled(case.model), onnx_runtime(case.model)
    for feeds in map(case.feeds, case.odd):
        assert_close(run(feeds), reference(feeds))


@pytest.mark.parametrize("seed", range(30 * EFFORT))
def test_random_program(seed):
    case = RandomProgram(seed + 1_000_000, most_stages=8)
    run = modelled(case.program)
    for feeds in case.trials():
        assert_same(run(feeds), interpret(case.program, feeds), str(case.program))


@pytest.mark.parametrize("seed", range(1, 12 * EFFORT, 2))
def test_random_network(seed):
    case = RandomModel(seed)
    feeds = case.feeds()
    assert_close(modelled(case.model, {"x": feeds["x"].shape})(feeds), onnx_runtime(case.model)(feeds))


@pytest.mark.parametrize("first", range(0, 100 * EFFORT, 50))
def test_random_programs_under_random_bindings(first):
    used = Counter()
    for seed in range(first, first + 50):
        case, schedules = RandomProgram(seed), RandomGpuSchedules(random.Random(seed))
        run = modelled(case.program, schedule=schedules, longest=1500)
        for feeds in case.trials():
            if (actual := run(feeds)) is not None:
                assert_same(actual, interpret(case.program, feeds), "\n".join([*schedules.log, f"seed {seed}"]))
                used += schedules.used
    assert used.keys() >= {"blocks", "vthread", "threadIdx", "cooperative", "across threads", "double buffer"}


@pytest.mark.parametrize("name", ["product", "half product", "softmax", "attention", "transpose"])
def test_sketches_and_their_mutants_are_right(name):
    model, feeds, _ = CASES[name]
    shapes, rng, seen = {key: feed.shape for key, feed in feeds.items()}, random.Random(0), set()

    def mutant(kernel):
        rules = GpuRules(Task(kernel, cuda(90), 1), cuda(90))
        candidate = rules.space.candidate(rules.mutate(rules.space.candidate(rules.draw(rng)), rng))
        seen.add(candidate.steps)
        return candidate.steps

    for _ in range(5 * EFFORT):
        assert_close(modelled(model, shapes, schedule=mutant)(feeds), onnx_runtime(model)(feeds))
    assert len(seen) > 1


def test_an_index_from_data_is_checked():
    run = modelled(GATHER)
    for rows, index in ((4, 4), (4, -5), (0, 0)):
        with pytest.raises(einfuse.Error, match="out of range"):
            run({"x": normal(rows, 3), "i": np.array([0, index])})


def without(body, unwanted):
    kept = [statement for statement in body if not unwanted(statement)]
    return [replace(x, body=without(x.body, unwanted)) if hasattr(x, "body") else x for x in kept]


@pytest.mark.parametrize(
    ("unwanted", "report"),
    [
        (lambda x: isinstance(x, ir.Barrier), "threads race on"),
        (lambda x: isinstance(x, ir.Write) and x.place.buffer.space is ir.Space.SHARED, "never written"),
    ],
)
def test_the_interpreter_reports_faults(unwanted, report):
    (function,) = compile_with_functions(CASES["transpose"][0], target="cuda:sm_90")[1].values()
    memories = [np.zeros(3 * 35 * 50 * 4, np.uint8) for _ in function.buffers]
    assert launch(function, memories, [])
    with pytest.raises(CompilerError, match=report):
        launch(replace(function, body=without(function.body, unwanted)), memories, [])
    with pytest.raises(CompilerError, match="out of its range"):
        launch(function, [memory[:-4] for memory in memories], [])


def bound(schedule):
    return schedule.annotate("y", "i0", "blockIdx.x").annotate("y", "i1", "threadIdx.x")


def copied(schedule, scope):
    return bound(schedule).cache_read("b", ["y"], "c", scope).compute_at("c", "y", "i0")


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda s: s.annotate("y", "i0", "parallel"), "bind it to blocks or threads"),
        (lambda s: s.annotate("y", "i0", "threadIdx.y").annotate("y", "i1", "threadIdx.x"), "needs 6144 threads"),
        (lambda s: copied(s, "shared"), "bytes of shared memory"),
        (lambda s: copied(s, "local"), "each thread would hold"),
        (lambda s: copied(s, "local").double_buffer("c"), "must be in shared memory"),
        (lambda s: bound(s).split("y", "k0", 16).tensorize("y", "k0i"), "products of two float16"),
        (lambda s: s.tensorize("y", "i0"), "not the loop of a sum"),
        (lambda s: s.double_buffer("y"), "a result or a reduction"),
    ],
)
def test_what_a_device_cannot_run_is_refused(steps, reason):
    with pytest.raises(einfuse.Error, match=reason):
        modelled(steps(einfuse.Schedule(MATMUL)))


def test_too_many_arguments_are_refused(monkeypatch):
    monkeypatch.setattr("einfuse._target.gpu.Gpu.most_arguments", 3)
    with pytest.raises(einfuse.Error, match="needs 4 arguments"):
        modelled(bound(einfuse.Schedule(MATMUL)))
