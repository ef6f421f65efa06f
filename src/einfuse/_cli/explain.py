"""`einfuse explain`."""

import enum
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import assert_never

from einfuse._api.module import Kernel
from einfuse._api.sources import Reading, open_source
from einfuse._backends.registry import backend_for
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, NeedsValues
from einfuse._base.origins import source_lines, with_names
from einfuse._cli.subject import Report, Subject
from einfuse._cli.terminal import amount, counted, plain, plain_lines
from einfuse._host.saved.file import is_saved
from einfuse._runtime.plan import Call
from einfuse._tensor.ir import Program, Stage


class Form(enum.StrEnum):
    """The forms that a program passes through."""

    IMPORTED = "imported"
    REWRITTEN = "rewritten"
    LOOPS = "loops"
    SOURCE = "source"
    LLVM = "llvm"
    ASM = "asm"


def describe(subject: Subject, only: int | None, form: Form | None) -> Report:
    calls = dict(enumerate(subject.launched.values()))
    if only is not None:
        if only not in calls:
            raise InputError(f"there is no kernel {only}; a run has {counted(len(calls), 'kernel')}, numbered from 0")
        calls = {only: calls[only]}
    is_compiled = isinstance(subject.source, str | Path) and is_saved(subject.source)
    if is_compiled and form in (Form.IMPORTED, Form.REWRITTEN, Form.LOOPS):
        raise InputError(f"a saved module does not keep the form {form}; explain the model that it came from")
    kernels = [_kernel(subject, place, call) for place, call in calls.items()]
    match form:
        case None:
            return {"kernels": kernels}
        case Form.IMPORTED | Form.REWRITTEN:
            parts = [repr(x) if only is None else _part(x, calls[only].origins) for x in _programs(subject, form)]
            return {"kernels": kernels, "program": "\n\n".join(filter(None, parts))}
        case Form.LOOPS:
            texts = _loops(subject)
        case Form.SOURCE | Form.LLVM | Form.ASM:
            compiled = subject.executable.program
            texts = {call.code: Kernel(call, compiled.codes[call.code]).source for call in calls.values()}
            backend = backend_for(compiled.target)
            if form is Form.LLVM and backend.language != "LLVM IR":
                raise InputError("a kernel for a GPU has no LLVM IR; use --ir source")
            if form is Form.ASM:
                texts = {code: backend.assembly(text) for code, text in texts.items()}
        case _:
            assert_never(form)
    return {"kernels": [kernel | {"ir": texts[kernel["code"]]} for kernel in kernels]}


def _kernel(subject: Subject, place: int, call: Call) -> Report:
    code = subject.executable.program.codes[call.code]
    return {
        "kernel": place,
        "code": call.code,
        "phase": call.phase,
        "tasks": subject.value(call.tasks),
        "flops": subject.value(call.flops),
        "bytes": subject.value(call.traffic),
        "nodes": call.origins,
        "boundary": call.boundary,
        "units": code.units,
        "lines": source_lines(call.origins),
        "stages": with_names(code.stages, dict(call.names)),
        "schedule": with_names(code.schedule, dict(call.names)),
    } | ({"block": asdict(code.device)} if code.device else {})


def _programs(subject: Subject, form: Form) -> list[Program]:
    """The cache keeps no early forms, so the passes run again."""
    from einfuse._build.passes import rewrite
    from einfuse._build.split import plain_programs

    source = open_source(subject.source, subject.settings.target, Reading(tuple(subject.module._names)))
    shapes, values = subject.shapes, dict[str, Array]()
    while True:
        try:
            program = source.load(shapes, values)
        except NeedsValues as need:
            feeds = {
                feed.name: array for feed, array in zip(subject.executable.program.feeds, subject.arrays, strict=True)
            }
            shapes = {name: array.shape for name, array in feeds.items()}
            values |= {name: feeds[name] for name in need.names}
        else:
            return (
                [program]
                if form is Form.IMPORTED
                else [rewrite(x, subject.settings) for x in plain_programs(program, subject.settings)]
            )


def _part(program: Program, origins: Collection[str]) -> str:
    """The tensors that came from these source nodes."""
    return "\n".join(
        repr(tensor)
        for tensor in program.tensors
        if any(origin in origins for origin in (tensor.origins if isinstance(tensor, Stage) else [tensor.name]))
    )


def _loops(subject: Subject) -> dict[int, str]:
    """By the number of its code, the loop IR of each launch."""
    from einfuse._build.kernels import launches_of, source_of, variants_of
    from einfuse._build.pipeline import fuse
    from einfuse._schedule.steps import replay

    settings = subject.settings
    instances = [x for program in _programs(subject, Form.REWRITTEN) for x in fuse(program, settings)[1]]
    recorded, _ = settings.tuning.recorded([instance.kernel for instance in instances], settings.target)
    texts = {
        source_of(launch, settings.target)[0]: repr(launch.function)
        for kernel in {instance.kernel for instance in instances}
        for variant in variants_of(kernel, settings.target, settings.threads, recorded.get(kernel))
        for launch in launches_of(replay(kernel, variant.steps, settings.target), settings.target)
    }
    return {number: texts[code.symbol] for number, code in enumerate(subject.executable.program.codes)}


def text_of(report: Report) -> str:
    if "program" in report:
        return plain_lines(report["program"])
    return "\n".join(_lines(report)).rstrip()


def _lines(report: Report) -> Iterator[str]:
    first_use: dict[int, int] = {}
    for kernel in report["kernels"]:
        costs = f"{counted(kernel['tasks'], 'task')}, {amount(kernel['flops'], 'FLOP')}, {amount(kernel['bytes'], 'B')}"
        yield f"kernel {kernel['kernel']} (phase {kernel['phase']}): {costs}"
        yield f"  nodes: {plain(', '.join(kernel['nodes']))}"
        yield from (f"    {plain(origin)}: {plain(text)}" for origin, text in kernel["lines"].items())
        yield f"  ends because: {plain(kernel['boundary'])}"
        if kernel["units"]:
            yield f"  matrix units: {', '.join(kernel['units'])}"
        if block := kernel.get("block"):
            held = (
                f", {block['registers']} registers, {amount(block['spilled_bytes'], 'B')} spilled"
                if block["registers"]
                else ""
            )
            yield f"  a block: {counted(block['threads'], 'thread')}, {amount(block['shared_bytes'], 'B')} shared{held}"
        if (first := first_use.setdefault(kernel["code"], kernel["kernel"])) != kernel["kernel"]:
            yield f"  same code as kernel {first}"
        else:
            for part in ("ir",) if "ir" in kernel else ("stages", "schedule"):
                yield f"  {part}:"
                yield textwrap.indent(plain_lines(kernel[part].rstrip()), "    ")
        yield ""
