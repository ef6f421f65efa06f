"""Compiling in several processes gives what compiling in one does."""

import functools
import os
import pickle
import subprocess
import sys

import pytest
from support.random_programs import RandomProgram

from einfuse._api.compile import settings_for
from einfuse._build import pipeline
from einfuse._build.workers import shared_workers


def after_a_pause(code):
    """A job that a worker can unpickle, though it cannot import this module."""
    return functools.partial(eval, f"__import__('time').sleep(0.05) or (lambda os: {code})(__import__('os'))")


def test_jobs_are_shared_and_a_dead_worker_loses_none():
    with shared_workers() as workers:
        workers.hire(1)
        assert any(len(set(workers.run([after_a_pause("os.getpid()")] * 4, lambda _: None))) == 2 for _ in range(99))
        crash = after_a_pause(f"os.getpid() == {os.getpid()} or os._exit(1)")
        assert workers.run([crash] * 5, lambda _: None) == [True] * 5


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
