"""Opens a module of several targets: picks the code for this host, and derives its weights from those stored."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._host.executable import Executable
from einfuse._host.ir import HostProgram
from einfuse._runtime.memory import allocate
from einfuse._runtime.plan import Port
from einfuse._target.gpu import AnyTarget
from einfuse._target.host import host_target, lacking, processor_for


def merit(target: AnyTarget) -> tuple[int, int]:
    """Of two that a host can run, the one with wider vectors is better, and then the one with more instructions."""
    return target.lanes, len(target.features)


def best_for_host(programs: Sequence[HostProgram]) -> HostProgram:
    """If this host can run none, one of its own architecture if there is one."""

    def rank(program: HostProgram) -> tuple[object, ...]:
        target, host = processor_for(program.target), host_target()
        return not lacking(target), target.is_x86 == host.is_x86, merit(target), target.tune == host.tune

    return max(programs, key=rank) if len(programs) > 1 else programs[0]


def unpacked(program: HostProgram, stored: Array) -> tuple[HostProgram, Array]:
    """The program with weights of its own, which hold on to nothing else. One that cannot run here gets none."""
    if (unpacking := program.unpacking) is None:
        return program, stored
    if lacking(program.target):
        return replace(program, unpacking=None), allocate(0)
    weights = allocate(unpacking.weight_bytes)
    for source, target, length in unpacking.copies:
        weights[target : target + length] = stored[source : source + length]
    if unpacker := unpacking.program:
        feeds = _views(stored, unpacker.feeds, unpacking.sources)
        targets = _views(weights, unpacker.results, unpacking.targets)
        executable = Executable(replace(unpacker, threads=program.threads), stored[unpacking.program_weights :])
        executable.run_into(feeds, targets, None)
    return replace(program, unpacking=None), weights


def _views(block: Array, ports: Iterable[Port], offsets: Iterable[int]) -> list[Array]:
    return [
        np.ndarray([extent.hi for extent in port.shape], port.dtype.numpy, block, offset)
        for port, offset in zip(ports, offsets, strict=True)
    ]
