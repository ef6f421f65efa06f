"""Compiling in several processes gives what compiling in one does."""

import functools
import os
import pickle
import subprocess
import sys
import time

import pytest
from support.random_programs import RandomProgram

from einfuse._api.compile import settings_for
from einfuse._build import pipeline
from einfuse._build.workers import Workers


def process_after_a_pause():
    time.sleep(0.05)
    return os.getpid()


def crash_in_a_worker(parent):
    time.sleep(0.05)
    if os.getpid() != parent:
        os._exit(1)
    return "done"


def test_jobs_are_shared_and_a_dead_worker_loses_none():
    with Workers(1) as workers:
        workers._workers[0].connection.poll(None)
        assert len(set(workers.run([process_after_a_pause] * 40, lambda _: None))) == 2
    with Workers(1) as workers:
        workers._workers[0].connection.poll(None)
        assert workers.run([functools.partial(crash_in_a_worker, os.getpid())] * 5, lambda _: None) == ["done"] * 5


@pytest.mark.parametrize("seed", range(20))
def test_a_kernel_survives_the_trip_to_a_worker(seed):
    settings = settings_for("cpu", 2)
    for instance in pipeline.fuse(pipeline.rewrite(RandomProgram(seed).program, settings), settings)[1]:
        copy = pickle.loads(pickle.dumps(instance.kernel))
        assert list(map(repr, copy.stages)) == list(map(repr, instance.kernel.stages))


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    statements = "; ".join(
        f"t{n + 1}[I] +=! t{n}[K] * (I + K).cast(`float32`) where I in {n % 7 + 2}" for n in range(120)
    )
    text = f'- einstein_v2("{statements}", input_dict={{"t0": "float32[3]"}})'
    script = tmp_path / "script.py"
    script.write_text(f"import einfuse\nprint('started', flush=True)\nprint(einfuse.compile({text!r})([0, 0, 0]))")
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert printed == "started\n[0. 0.]\n"
