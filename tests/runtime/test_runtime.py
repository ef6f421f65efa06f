"""Memory, threads and processes."""

import itertools
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.phased_program import TEXT, problem

import einfuse
from einfuse._runtime.native.arena import pack, settle
from einfuse._runtime.native.records import Call, LaunchState, Plan, Share, Temporary
from einfuse._runtime.native.sharing import divide_tasks
from einfuse._runtime.sizing import Work


@pytest.fixture(scope="module")
def module():
    return einfuse.compile(TEXT, threads=3)


@pytest.mark.parametrize("shape", [(3, 5), (300, 211)])
@pytest.mark.parametrize(
    "hold", [lambda y: y, lambda y: y[1:, ::2].T, memoryview, np.from_dlpack], ids=["array", "view", "buffer", "dlpack"]
)
def test_later_runs_leave_a_live_result_alone(module, hold, shape):
    held = []
    for seed in range(12):
        x, expected = problem(seed, shape)
        held.append((hold(module(x)), hold(expected)))
        module(-x)
    for actual, expected in held:
        np.testing.assert_array_equal(actual, expected)


def test_the_memory_of_a_dead_result_is_used_again(module):
    x, _ = problem(0)
    assert len({module(x).ctypes.data for _ in range(20)}) <= 3


def test_a_result_can_be_written_fed_back_and_outlive_its_module():
    module, (x, expected) = einfuse.compile(TEXT), problem(0)
    y = module(x)
    y[...] = x
    z = module(y)
    del module
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(z, expected)


def test_sizes_may_rise_and_fall(module):
    for seed, shape in enumerate([(1, 1), (700, 900), (2, 3), (700, 900), (1, 70_001), (70_001, 1), (2, 3)]):
        x, expected = problem(seed, shape)
        np.testing.assert_array_equal(module(x), expected)


def test_concurrent_callers_get_their_own_answers(module):
    def work(seed):
        x, expected = problem(seed, (200 + seed % 3, 211))
        own = module if seed % 4 else einfuse.compile(TEXT, {"x": x.shape}, threads=2 + seed // 4)
        return all(np.array_equal(own(x), expected) for _ in range(40))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as executor:
            assert all(executor.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_a_forked_child_runs_and_compiles(module):
    (x, expected), (other, other_expected) = problem(0), problem(1)
    before = module(x)
    if not (child := os.fork()):
        right = False
        try:
            signal.alarm(120)  # a hang fails the test
            modules = [module, einfuse.compile(TEXT, {"x": x.shape}, threads=4)]
            right = all(np.array_equal(each(other), other_expected) for each in modules for _ in range(5))
            before[...] = 0
        finally:
            os._exit(0 if right else 1)
    results = [module(x) for _ in range(20)]
    assert os.waitpid(child, 0)[1] == 0
    assert all(np.array_equal(result, expected) for result in [before, *results])


def test_the_caller_keeps_its_subnormals(module):
    module(problem(0)[0])
    assert np.float32(2.0**-126) / np.float32(4) > 0


def arranged(lives, lengths):
    """Native functions that only compute also run as Python."""
    temporaries = [Temporary(first=first, last=last) for first, last in lives]
    plan = Plan(temporary_count=len(lives), temporaries=temporaries, phase_count=12)
    return plan, LaunchState(lengths=lengths, offsets=[0] * len(lives), order=[0] * len(lives), tops=[0] * 12)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_never_overlap(seed):
    rng = random.Random(seed)
    lives = [sorted(rng.choices(range(12), k=2)) for _ in range(40)]
    plan, launch = arranged(lives, [])
    for place in (pack, settle, settle):
        launch.lengths = sizes = [64 * rng.choice([0, 1, 2, 64, rng.randrange(200)]) for _ in lives]
        total, offsets = place(plan, launch), launch.offsets
        assert all(offset + size <= total for offset, size in zip(offsets, sizes, strict=True))
        for a, b in itertools.combinations(range(len(lives)), 2):
            if max(lives[a][0], lives[b][0]) <= min(lives[a][1], lives[b][1]):
                assert max(offsets[a], offsets[b]) >= min(offsets[a] + sizes[a], offsets[b] + sizes[b])
        assert settle(plan, launch) <= total


def test_a_chain_needs_two_buffers():
    assert pack(*arranged([(step, step + 1) for step in range(10)], [640] * 10)) == 1280


def divided(calls, threads):
    shares = [Share(call=Call(phase=phase), tasks=tasks, cycles=cycles) for phase, tasks, cycles in sorted(calls)]
    divide_tasks(LaunchState(share_count=len(shares), shares=shares), threads)
    return [Work(number, x.call.phase, x.tasks, x.cycles, x) for number, x in enumerate(shares)]


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
@pytest.mark.parametrize("seed", range(5))
def test_every_task_runs_once(seed, threads):
    rng = random.Random(seed)
    calls = [(rng.randrange(6), rng.choice([1, 2, 7, 67, 999]), 10 ** rng.randrange(9)) for _ in range(20)]
    for work in divided(calls, threads):
        ran = [task for thread in range(threads) for chunk in work.chunks(thread, threads) for task in chunk]
        assert ran == list(range(work.tasks))


@pytest.mark.parametrize(("calls", "tasks", "threads"), [(4, 1, 4), (2, 3, 2), (3, 2, 6), (4, 5, 4)])
def test_what_does_not_go_round_is_dealt_in_turn(calls, tasks, threads):
    works = divided([(0, tasks, 10**6)] * calls, threads)
    loads = [sum(len(chunk) for work in works for chunk in work.chunks(thread, threads)) for thread in range(threads)]
    assert loads == [calls * tasks // threads] * threads
