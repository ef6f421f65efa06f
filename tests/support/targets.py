"""Code for every CPU target, run on whatever host there is.

A target's own code runs if the host has its instructions, or for AArch64 under QEMU. Its schedules and IR also run on
any host: they are built for a lesser processor, to which LLVM legalises them.
"""

import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from einfuse._api.compile import compile_module
from einfuse._build.settings import Settings
from einfuse._host.export.folder import export
from einfuse._host.samples import pick_sizes
from einfuse._runtime.sizing import bind_sizes
from einfuse._target import cpu
from einfuse._target.host import lacking
from support import guarded

ARM_COMPILER = "aarch64-linux-gnu-gcc"
HAS_QEMU = all(map(shutil.which, (ARM_COMPILER, "qemu-aarch64")))
_BASELINE = next(family for family in (cpu.AVX2, cpu.SSE4, cpu.NEON) if not lacking(family))


def legalised(target):
    """The same schedules and IR, in the instructions of a processor that this host includes."""
    return replace(target, triple=_BASELINE.triple, cpu=_BASELINE.cpu, tune="generic", features=_BASELINE.features)


def ways_to_run(*names):
    """A parameter of a test for each way in which these targets' code can run here."""
    found = []
    for name in names:
        target = cpu.NAMED[name]
        if not lacking(target) or (HAS_QEMU and not target.is_x86):
            found.append(pytest.param(target, id=name))
        if not set(target.features) <= set(_BASELINE.features) and (target.is_x86 or not HAS_QEMU):
            found.append(pytest.param(legalised(target), id=f"{name} legalised"))
    return found


EVERY_TARGET = ways_to_run("x86-64-v2", "x86-64-v3", "icelake-server", "neoverse-n1")


def compile_for(target, source, shapes=None, threads=2, runs=True, **settings):
    """A function from feeds to outputs. On the host, the feeds end at a guard page. Unless it `runs`, the module."""
    module = compile_module(source, shapes, Settings(target, threads, **settings))
    if not runs:
        return module
    run = (
        _emulated(module)
        if lacking(target)
        else lambda feeds: module.run({name: guarded(feed, True) for name, feed in feeds.items()})
    )
    run.module = module
    return run


def _emulated(module):
    executable, holder = module._compiled(), tempfile.TemporaryDirectory()
    plan, folder = executable.program, Path(holder.name)
    export(folder, "model", [plan], executable.weights, pick_sizes(plan))
    build = [ARM_COMPILER, "example.c", "model.o", "-static", "-lm", "-pthread", "-o", "example"]
    subprocess.run(build, cwd=folder, check=True)

    def run(feeds):
        arrays = [feeds[feed.name] for feed in plan.feeds]
        for number, array in enumerate(arrays):
            array.tofile(folder / f"input{number}.bin")
        sizes = bind_sizes(plan.feeds, [array.shape for array in arrays])
        command = ["qemu-aarch64", "-cpu", "max", "./example", "-d", ".", *map(str, sizes.values())]
        subprocess.run(command, cwd=holder.name, check=True, timeout=100, stdout=subprocess.DEVNULL)
        return {
            port.name: np.fromfile(folder / f"output{number}.bin", port.dtype.numpy).reshape(
                [extent.evaluate(sizes.get) for extent in port.shape]
            )
            for number, port in enumerate(plan.results)
        }

    return run
