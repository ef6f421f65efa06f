"""Service under load. How fast it stays is for `python -m benchmarks load`; `test_runtime.py` has the plain cases."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import TESTS, onnx_model
from support.phased_program import TEXT, problem

import einfuse
from einfuse import ops
from einfuse._base.cgroups import cpu_quota


def in_new_process(script):
    prelude = "import os, time, numpy as np, einfuse\nfrom support.phased_program import TEXT, problem\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + script], cwd=TESTS, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_threads_that_make_the_first_run_of_several_modules_at_once():
    loop = onnx_model(
        """(float[n] x, int64 trips) => (float[n] y) { y = Loop(trips, , x) <body = step (int64 i, bool c, float[n] s)
            => (bool d, float[n] t) { d = Identity(c) t = Add(s, x) }> }"""
    )
    (x, expected), together = problem(0), threading.Barrier(6)

    def work(modules):
        together.wait()
        return all(np.array_equal(modules[0](x), expected) and modules[1]([1], 9) == 10 for _ in range(5))

    with ThreadPoolExecutor(6) as executor:
        for _ in range(20):
            assert all(executor.map(work, [(einfuse.compile(TEXT, threads=3), einfuse.compile(loop))] * 6))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_a_fork_while_other_threads_run_and_compile():
    module, (x, expected), stop = einfuse.compile(TEXT, threads=3), problem(0), threading.Event()

    def compile_one():
        return einfuse.compile(ops.input("x", [3]) * 2)([1, 2, 3]).tolist() == [2, 4, 6]

    def keep(work):
        while not stop.wait(0.001):
            assert work()

    def run_one():
        return np.array_equal(module(x), expected)

    compile_one()  # Python's own locks on imports do not survive a fork
    with ThreadPoolExecutor(2) as executor:
        busy = [executor.submit(keep, work) for work in (compile_one, run_one)]
        try:
            for _ in range(8):
                time.sleep(0.01)
                if not (child := os.fork()):
                    right = False
                    try:
                        signal.alarm(60)  # a hang fails the test
                        right = run_one() and compile_one()
                    finally:
                        os._exit(0 if right else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    assert [future.result() for future in busy] == [None, None]


@pytest.mark.linux
def test_many_threads_on_one_core_are_right_and_then_sleep():
    script = """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
before, (x, expected) = set(os.listdir("/proc/self/task")), problem(0)
einfuse.compile(TEXT)(x)
print(len(set(os.listdir("/proc/self/task")) - before))
module = einfuse.compile(TEXT, threads=48)
assert all(np.array_equal(module(x), expected) for _ in range(300))
workers = set(os.listdir("/proc/self/task")) - before

def activity():  # the state of each worker, and how often it has had a core
    lines = [line for worker in workers for line in open(f"/proc/self/task/{worker}/status")]
    return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

while True:
    earlier = activity()
    time.sleep(0.3)
    if activity() == earlier:
        break
print(len(workers), sum("sleeping" in line for line in earlier), np.array_equal(module(x), expected))"""
    assert in_new_process(script) == ["0", "47", "47", "True"]


def test_python_goes_on_during_a_run():
    """With switching by the clock turned off, this thread gets to run only if the other lets go of the lock."""
    text = '- einstein_v2("y[N] +=! (x[N] * K).call(`sin`) where K in 100000", input_dict={"x": "float32[64]"})'
    module, x, state = einfuse.compile(text, threads=1), np.ones(64, np.float32), {"inside": False, "seen": False}
    module(x)

    def work():
        for _ in range(1000):
            state["inside"] = not state["seen"]
            if state["inside"]:
                module(x)
        state["inside"] = False

    interval, thread = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        state["seen"] = state["inside"]
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert state["seen"]


@pytest.mark.linux
def test_nothing_piles_up_over_runs_or_over_modules():
    """Counts what stays allocated, which unlike the resident size is the same each time."""
    script = """
import ctypes, gc, sys

class Heap(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]

def held():
    gc.collect()
    heap = ctypes.CDLL(None).mallinfo2
    heap.restype, lists = Heap, (open("/proc/self/maps").readlines(), os.listdir("/proc/self/fd"))
    return np.array([sum(heap().fields[k] for k in (4, 7)), sys.getallocatedblocks(), *map(len, lists)])

def growth(work, count):
    for step in range(count // 10):
        work(step)
    before = held()
    for step in range(count):
        work(step)
    print(*held() - before)

module, feeds = einfuse.compile(TEXT, threads=2), [problem(0, shape)[0] for shape in [(3, 5)] * 9 + [(100, 90)]]
growth(lambda step: module(feeds[step % 10]), 100_000)
built = [einfuse.ops.input("x", [3, 5]) * 2]
growth(lambda step: einfuse.compile(TEXT if step % 20 else built, threads=2)(feeds[0]), 1000)"""
    if not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    for heap_bytes, objects, mappings, files in np.reshape(list(map(int, in_new_process(script))), (2, 4)):
        assert heap_bytes < 300_000 and objects < 500 and mappings < 20 and files == 0


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/seen/from/outside", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "150000", "cpu/job/cpu.cfs_period_us": "50000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_the_quota_of_a_container(groups, files, cores, tmp_path):
    for name, content in [("proc/self/cgroup", groups), *((f"sys/fs/cgroup/{x}", y) for x, y in files.items())]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert cpu_quota(tmp_path) == cores


@pytest.mark.linux
def test_where_memory_may_not_be_both_written_and_executed():
    script = """
import ctypes
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0:  # PR_SET_MDWE, with PR_MDWE_REFUSE_EXEC_GAIN
    x, expected = problem(0)
    print(np.array_equal(einfuse.compile(TEXT, threads=2)(x), expected))"""
    assert (in_new_process(script) or pytest.skip("needs Linux 6.3")) == ["True"]
