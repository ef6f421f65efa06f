"""`einfuse.Schedule`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from einfuse._api.boundary_module import with_boundary
from einfuse._api.compile import checked_shapes, compile_module, settings_for
from einfuse._api.load import module_of
from einfuse._api.module import Module
from einfuse._api.schedule_parts import Part, fresh_name, fused_parts
from einfuse._api.sources import Scheduled, open_source
from einfuse._backends.interface import Variant
from einfuse._base.errors import InputError, ScheduleError
from einfuse._base.origins import source_lines, with_names
from einfuse._build.kernels import compile_variant, variants_of
from einfuse._build.link import link_program
from einfuse._build.settings import Settings
from einfuse._expr.memo import compiling
from einfuse._fuse.extract import Instance
from einfuse._schedule import ansor, calls
from einfuse._schedule.keys import kernel_key
from einfuse._schedule.legality import verify
from einfuse._schedule.realize import realize
from einfuse._schedule.records import Record, parse_record
from einfuse._schedule.regions import tight_trips
from einfuse._schedule.steps import Step, replay, runnable
from einfuse._schedule.whole import Whole, whole_kernel

Length = int | str  # a number, or text such as "max(n // 4, 1)" over the program's sizes
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class _Fused:
    """The arguments of `Schedule.fused`, and the settings that its `options` gave."""

    program: object
    shapes: Shapes
    options: dict[str, Any]
    settings: Settings


class Schedule(Scheduled):
    """The loops of a program, as steps have changed them. Pass it to `einfuse.compile` in place of the program.

    It starts with one plain loop nest for each stage. A step changes the schedule and returns it; an illegal one
    raises an `einfuse.Error` with the reason, and changes nothing. Printing shows the loops.
    """

    def __init__(self, program: object, shapes: Shapes | None = None) -> None:
        """`program` and `shapes` are as for `einfuse.compile`."""
        with compiling():
            whole = whole_kernel(open_source(program).load(checked_shapes(shapes), {}))
        self._basis: Whole | _Fused = whole
        self._parts = [Part(whole.kernel)]

    @classmethod
    def fused(cls, program: object, shapes: Shapes | None = None, **options: Any) -> Self:
        """Plain loops for the kernels that `compile` would cut the program into, given the same `options`.

        Steps may come in any order, so whether they are legal together is checked when it is compiled.
        """
        usual: dict[str, Any] = {"target": "cpu", "threads": None}
        settings, pinned = settings_for(**(usual | options)), checked_shapes(shapes)
        options = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in options.items()}
        schedule = cls.__new__(cls)
        schedule._basis = _Fused(program, pinned, options | {"threads": settings.threads}, settings)
        with compiling():
            schedule._parts = fused_parts(open_source(program, settings.target).load(pinned, {}), settings)
        return schedule

    @classmethod
    def default(cls, program: object, shapes: Shapes | None = None, **options: Any) -> Self:
        """What `compile` does: `fused`, with the steps that the compiler or the `records` choose."""
        schedule = cls.fused(program, shapes, **options)
        assert isinstance(schedule._basis, _Fused)
        settings, parts = schedule._basis.settings, schedule._parts
        taken = {name for part in parts for name in part.names.values()}
        with compiling():
            recorded, _ = settings.tuning.recorded([part.kernel for part in parts], settings.target)
            for part in parts:
                steps = variants_of(part.kernel, settings.target, settings.threads, recorded.get(part.kernel))[0].steps
                added = {}
                for name in replay(part.kernel, steps, settings.target).by_name:
                    if name not in part.names:
                        added[name] = fresh_name(with_names(name, part.names), taken)
                        taken.add(added[name])
                for step in steps:
                    schedule._apply(part, part.step_for(part.call_for(step, added)))
        return schedule

    @classmethod
    def from_ansor(cls, program: object, line: str | bytes, shapes: Shapes | None = None) -> Self:
        """Replay a line of an Ansor log on the computation that it was tuned for."""
        schedule = cls(program, shapes)
        assert isinstance(schedule._basis, Whole)
        importer, (part,) = ansor.Importer(schedule._basis.names), schedule._parts
        for number, entry in enumerate(ansor.steps_in(line)):
            try:
                with compiling():
                    for step in importer.translate(number, entry, part.nest):
                        schedule._apply(part, step)
            except ScheduleError as error:
                raise ScheduleError(f"step {number} of the record, {entry}: {error}") from None
        return schedule

    @classmethod
    def from_record(cls, program: object, line: str, shapes: Shapes | None = None) -> Self:
        """Rebuild what `to_record` wrote."""
        record = parse_record(str(line).lstrip("\ufeff"))
        if record is None or record.kind not in ("schedule", "fused schedule"):
            raise InputError("this is not a line that Schedule.to_record wrote, or it is of a later version")
        try:
            is_fused = record.kind == "fused schedule"
            schedule = (
                cls.fused(program, shapes, **json.loads(record.detail or "")) if is_fused else cls(program, shapes)
            )
        except (json.JSONDecodeError, TypeError):
            raise InputError("the options of this record are damaged") from None
        if record.key != schedule._key:
            raise InputError("the record is of a program with other stages or shapes")
        for call in record.steps or ():
            schedule._call(*call if isinstance(call, list) else [call])
        return schedule

    def to_record(self) -> str:
        """One line of JSON."""
        steps = [part.call_for(step) for part in self._parts for step in part.steps]
        if isinstance(self._basis, Whole):
            return Record("schedule", self._key, steps=steps).line
        return Record("fused schedule", self._key, steps=steps, detail=json.dumps(self._basis.options)).line

    def to_python(self) -> str:
        """Statements that rebuild it as `schedule`, given `einfuse` and `program`."""
        lines = ["schedule = einfuse.Schedule(program)"]
        if isinstance(basis := self._basis, _Fused):
            options = ({"shapes": basis.shapes} if basis.shapes else {}) | basis.options
            lines = [f"schedule = einfuse.Schedule.fused(program{''.join(f', {k}={v!r}' for k, v in options.items())})"]
        for part in self._parts:
            texts = source_lines(part.origins)
            comments = [f"{origin}: {texts[origin]}" if origin in texts else origin for origin in part.origins]
            lines += [""] * bool(comments) + [f"# {repr(comment)[1:-1]}" for comment in comments]
            for method, *arguments in map(part.call_for, part.steps):
                lines.append(f"schedule.{method}({', '.join(map(repr, arguments))})")
        return "\n".join(lines)

    @property
    def loops(self) -> dict[str, list[str]]:
        """The names of each stage's loops, outermost first. Stages come after those that they read."""
        blocks = [(part.names, block) for part in self._parts for block in part.nest.blocks]
        return {names.get(block.name, block.name): [loop.name for loop in block.visible] for names, block in blocks}

    @property
    def _key(self) -> str:
        return " ".join(kernel_key(part.kernel) for part in self._parts)

    def __repr__(self) -> str:
        texts = []
        for part in self._parts:
            with compiling(), part.in_authors_names():
                verify(realize(part.nest))
                texts.append(with_names(part.nest.text(tight_trips(part.nest)), part.names))
        return "\n".join(texts)

    def split(self, stage: str, loop: str, factor: Length | Sequence[Length], outer: bool = False) -> Self:
        """Cut `i` into `io` and `ii`, of length `factor`; with `outer`, that is the length of `io`.

        Several factors cut `ii` again, into `iio` and `iii`, and so on. None need divide the extent.
        """
        return self._call("split", stage, loop, factor, outer)

    def follow_split(self, stage: str, loop: str, source: tuple[str, str], levels: int) -> Self:
        """Split into `levels` + 1 loops, with the outer tiles that the split of the (stage, loop) `source` made."""
        return self._call("follow_split", stage, loop, source, levels)

    def follow_fused_split(
        self, stage: str, loop: str, sources: Sequence[tuple[str, str]], level: int, outer: bool = False
    ) -> Self:
        """Split by the product of the factors at `level` in the splits of the (stage, loop) `sources`."""
        return self._call("follow_fused_split", stage, loop, sources, level, outer)

    def fuse(self, stage: str, loops: Sequence[str]) -> Self:
        """Join neighbouring loops `i` and `j` into `i_j`."""
        return self._call("fuse", stage, loops)

    def reorder(self, stage: str, loops: Sequence[str]) -> Self:
        """Put all the stage's loops in this order, outermost first."""
        return self._call("reorder", stage, loops)

    def annotate(self, stage: str, loop: str, kind: str) -> Self:
        """`kind` is `parallel`, `vectorize`, `unroll` or `for`; or binds the loop, as `blockIdx.x` or `vthread` do."""
        return self._call("annotate", stage, loop, kind)

    def pragma(self, stage: str, loop: str, name: str, value: int) -> Self:
        """`auto_unroll_max_step` unrolls the innermost nests within the loop that take at most `value` steps."""
        return self._call("pragma", stage, loop, name, value)

    def storage_align(self, stage: str, axis: int, factor: int, offset: int) -> Self:
        """Pad the stage's buffer so that the stride of an axis, in elements, is `offset` modulo `factor`."""
        return self._call("storage_align", stage, axis, factor, offset)

    def compute_at(self, stage: str, host: str, loop: str) -> Self:
        """Compute the stage inside a loop around all its readers, over just the region that they read there."""
        return self._call("compute_at", stage, host, loop)

    def compute_with(self, stage: str, host: str, loop: str, follows: Sequence[int | None]) -> Self:
        """Compute a result in the outer loops of another; its axis `i` follows the host's axis `follows[i]`."""
        return self._call("compute_with", stage, host, loop, follows)

    def compute_inline(self, stage: str) -> Self:
        """Substitute the stage's expression for each read of it."""
        return self._call("compute_inline", stage)

    def compute_root(self, stage: str) -> Self:
        """Compute all of the stage by itself, as at the start."""
        return self._call("compute_root", stage)

    def cache_read(self, tensor: str, readers: Sequence[str], name: str, scope: str = "local") -> Self:
        """Make `readers` read an input or a stage through a new stage `name` that copies it."""
        return self._call("cache_read", tensor, readers, name, scope)

    def cache_write(self, stage: str, name: str, scope: str = "local") -> Self:
        """Move the computation to a new stage `name`, and leave the stage to copy from that."""
        return self._call("cache_write", stage, name, scope)

    def rfactor(
        self, stage: str, axis: int, length: Length, name: str, position: int = 0, interleaved: bool = False
    ) -> Self:
        """Make a stage `name` that reduces each run of `length` along a reduction axis; the stage combines them.

        The new stage's axis at `position` numbers the runs, or if `interleaved` the places within a run.
        """
        return self._call("rfactor", stage, axis, length, name, position, interleaved)

    def pack(
        self, stage: str, read: int, name: str, order: Sequence[int], panel: int | None = None, batch: int = 0
    ) -> Self:
        """Copy the stage's read number `read` into a new stage `name`, with the axes `order`.

        With a `panel`, the last of those is cut into panels of that width, which go after the first `batch` axes.
        """
        return self._call("pack", stage, read, name, order, panel, batch)

    def prefetch(self, stage: str, loop: str, tensor: str, address: Length) -> Self:
        """At each iteration, start to fetch a tensor's element at a row-major `address` over the stage's axes."""
        return self._call("prefetch", stage, loop, tensor, address)

    def double_buffer(self, stage: str) -> Self:
        """Keep two copies of a stage in a GPU's shared memory, and fetch the next while this one is read."""
        return self._call("double_buffer", stage)

    def tensorize(self, stage: str, loop: str) -> Self:
        """Do a loop of a sum, and the accumulators inside it, on the target's matrix unit."""
        return self._call("tensorize", stage, loop)

    def _call(self, *call: Any) -> Self:
        named = call[2] if call[:1] == ("cache_read",) and len(call) > 2 else call[1:2]
        stage = named[0] if isinstance(named, list | tuple) and named else None
        part = (
            self._parts[0] if isinstance(self._basis, Whole) else next((x for x in self._parts if x.has(stage)), None)
        )
        if part is None:
            raise ScheduleError(f"there is no stage {stage!r}; the stages are {list(self.loops)}")
        with compiling(), part.in_authors_names():
            self._apply(part, part.step_for(list(call) or [None]))
        return self

    def _apply(self, part: Part, step: Step) -> None:
        nest = step.apply(part.nest)
        if isinstance(self._basis, Whole):
            verify(realize(nest))
        for name in nest.by_name.keys() - part.nest.by_name.keys():
            if any(other.has(name) for other in self._parts):
                raise ScheduleError(f"the name {name} is taken")
        part.nest, part.steps = nest, (*part.steps, step)

    def _compile(self, settings: Settings, is_asked: bool) -> Module:
        if isinstance(basis := self._basis, Whole):
            instance = Instance(basis.kernel, basis.tensors, tuple(self.loops), "its schedule ends it")
            with compiling():
                compiled = {
                    basis.kernel: [compile_variant(basis.kernel, Variant(self._parts[0].steps), settings.target)]
                }
                return module_of(*link_program(basis.program, [instance], compiled, settings.target, settings.threads))
        own = basis.settings
        if is_asked and (settings.target, settings.threads) != (own.target, own.threads):
            raise InputError("a fused Schedule takes its target and its threads when it is made")
        for part in self._parts:
            with compiling(), part.in_authors_names():
                runnable(part.nest, own.target)
        choices = {kernel_key(x.kernel): [calls.encode(step, x.sizes) for step in x.steps] for x in self._parts}
        tuned = replace(own, tuning=replace(own.tuning, choices=choices))
        return with_boundary(compile_module(basis.program, basis.shapes, tuned))
