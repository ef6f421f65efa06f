"""The one object file of an export: kernels, driver and runtime, of which only the C interface shows."""

import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.machine_code import joined, object_code, with_attributes
from einfuse._expr.guard import Guard
from einfuse._expr.index import LARGEST_SIZE, product
from einfuse._host.arithmetic import Arithmetic
from einfuse._host.export.processor import requirements
from einfuse._host.export.systems import System
from einfuse._host.ir import HostProgram, Unpacking
from einfuse._host.lower import MODEL, function_text, lower
from einfuse._runtime.native import library, sessions
from einfuse._runtime.native.compiler import symbol_of
from einfuse._runtime.native.language import Symbol
from einfuse._runtime.native.records import Status
from einfuse._target.host import processor_for

MESSAGES = {
    Status.OK: "no error",
    Status.BAD_ARGUMENT: "an argument is out of range",
    Status.BAD_PROCESSOR: "this processor lacks instructions that the model was compiled for",
    Status.NO_WEIGHTS: "the weights cannot be opened",
    Status.BAD_WEIGHTS: "the weights are damaged, or belong to another export",
    Status.NO_MEMORY: "there is not enough memory",
    Status.BAD_INDEX: "an index that comes from the data is out of range",
    Status.CANCELLED: "the run was cancelled",
    Status.RAGGED_SLICES: "a loop must stack slices of one shape",
    Status.BAD_INPUT_SHAPE: "an input is a result of the last run, but the sizes give it another shape",
    Status.BAD_OUTPUT_SHAPE: "an output whose shape only the run can tell must be null",
    Status.BAD_SIZES: "the sizes are too large to compute with",
}
# Each Windows toolchain has another name for the function that touches the rax bytes of a large frame page by page, so
# the object has its own, as the bytes of:
# push rcx; push rax; lea rcx, [rsp+24]; next: cmp rax, 4096; jb last; sub rcx, 4096; test [rcx], al; sub rax, 4096;
# jmp next; last: sub rcx, rax; test [rcx], al; pop rax; pop rcx; ret
_PROBE = "einfuse.probe"
_PROBE_BYTES = bytes.fromhex(
    "5150 488d4c2418 483d00100000 7211 4881e900100000 8401 482d00100000 ebe7 4829c1 8401 5859c3"
)
_PROBE_ARRAY = f"[{len(_PROBE_BYTES)} x i8] [i8 {', i8 '.join(map(str, _PROBE_BYTES))}]"
_PROBE_SOURCE = f"""
define void @{_PROBE}() naked noinline nounwind prologue {_PROBE_ARRAY} {{
  unreachable
}}"""
_CHECKSUM_WORDS = 1 << 20  # summed at a time


def port_axes(program: HostProgram) -> int:
    return max((len(port.shape) for port in (*program.feeds, *program.results)), default=0)


def object_file(name: str, programs: Sequence[HostProgram], system: System, weights: Array) -> bytes:
    """`programs` are for processors of one architecture, the best first."""
    program, triple = programs[0], system.triple_for(processor_for(programs[0].target))
    unit, limits = library.unit_for(triple, system.name), _limits(program)
    guards = dict.fromkeys([*limits, *(guard for each in programs for guard in each.all_guards)])
    statuses, kernels = dict(zip(guards, itertools.count(Status.BAD_SIZES + 1), strict=False)), dict[str, str]()

    def lowered(part: HostProgram, prefix: str) -> Symbol:
        lower(part, unit, prefix, statuses)
        for code in part.codes:
            kernels[code.symbol] = with_attributes(
                zlib.decompress(code.source).decode(), f'"target-cpu"="{processor_for(part.target).cpu}"'
            )
        return Symbol(prefix + MODEL)

    variants = [_variant(each, lowered, f"driver{number}.") for number, each in enumerate(programs)]
    unit.define_text(_shapes_text(program, limits, statuses), library.FOR_DRIVERS, "")
    ranks = [len(port.shape) for port in (*program.feeds, *program.results)]
    ports = zip(
        itertools.accumulate(ranks, initial=0), ranks, [True] * len(program.feeds) + [*program.foreseen], strict=False
    )
    messages = [MESSAGES.get(status, "unknown status") for status in range(Status.BAD_SIZES + 1)]  # type: ignore[call-overload]
    messages += [guard.filled(map(str, guard.shown)) for guard in statuses]
    export = sessions.Export(
        variant_count=len(variants),
        variants=variants,
        threads=program.threads,
        weight_bytes=weights.size,
        checksum=_checksum(weights),
        shapes=Symbol("shapes"),
        extent_count=sum(ranks),
        ports=[sessions.Port(first=first, rank=rank, is_foreseen=is_foreseen) for first, rank, is_foreseen in ports],
        most_axes=port_axes(program),
        message_count=len(messages),
        messages=[message.encode(errors="backslashreplace") for message in messages],
    )
    unit.define_data(sessions.EXPORT.name, export)
    public = {symbol_of(function): name + function.__name__.removeprefix("model") for function in sessions.ENTRIES}
    for function in sessions.ENTRIES:
        unit.define(function)
    sources = [library.completed(unit, triple, system.name), *kernels.values()]
    if system.name == "windows":
        sources = [*(with_attributes(source, f'"probe-stack"="{_PROBE}"') for source in sources), _PROBE_SOURCE]
    source = joined(sources, public, "dllexport" if system.name == "windows" else "default")
    return object_code(source, triple, library.baseline(triple))


def _variant(program: HostProgram, lowered: Callable[[HostProgram, str], Symbol], prefix: str) -> sessions.Variant:
    needs, unpacking = requirements(processor_for(program.target)), program.unpacking or Unpacking(0, ())
    return sessions.Variant(
        model=lowered(program, prefix),
        requirement_count=len(needs),
        requirements=needs,
        is_packed_here=program.unpacking is not None,
        weight_bytes=unpacking.weight_bytes,
        copy_count=len(unpacking.copies),
        copies=[sessions.Copy(source=a, target=b, length=length) for a, b, length in unpacking.copies],
        unpacker=lowered(unpacking.program, prefix + "unpacker.") if unpacking.program else 0,
        unpacker_weights=unpacking.program_weights,
        sources=unpacking.sources,
        targets=unpacking.targets,
    )


def _limits(program: HostProgram) -> list[Guard]:
    """What arrays in Python satisfy by existing, and the model's own guards."""
    guards = [Guard(size.index, f"size {size} is negative") for size in program.sizes]
    guards += [Guard(LARGEST_SIZE - size.index, f"size {size} is too large for memory") for size in program.sizes]
    ports = (*program.feeds, *itertools.compress(program.results, program.foreseen))
    return [
        *guards,
        *program.guards,
        *(
            Guard(LARGEST_SIZE - product(x.shape) * x.dtype.bytes, f"{x.name!r} would be too large for memory")
            for x in ports
        ),
    ]


def _shapes_text(program: HostProgram, limits: list[Guard], statuses: Mapping[Guard, int]) -> str:
    lines: list[str] = []
    value = Arithmetic(lines, lambda size: f"sizes[{program.sizes.index(size)}]")
    for guard in limits:
        value.check(guard, statuses)
    extents = [value(extent) for port in program.feeds for extent in port.shape]
    for port, is_foreseen in zip(program.results, program.foreseen, strict=True):
        extents += [f"max({value(extent)}, 0)" if is_foreseen else "-1" for extent in port.shape]
    lines += [f"extents[{place}] = {extent}" for place, extent in enumerate(extents)]
    return function_text("shapes", "sizes: Row[int], extents: Row[int]", lines)


def _checksum(weights: Array) -> int:
    """As in `native/sessions.py`."""
    words, total = weights.view("<u8"), 0
    for start in range(0, len(words), _CHECKSUM_WORDS):
        part = words[start : start + _CHECKSUM_WORDS]
        total += int((part ^ part >> 32) @ (2 * np.arange(start, start + len(part), dtype=np.uint64) + 1))
    return total % 2**64
