"""`einfuse.Schedule`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Self

from einfuse._api.compile import checked_shapes
from einfuse._api.sources import Scheduled, open_source
from einfuse._backends.interface import Variant
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, ScheduleError
from einfuse._build.kernels import compile_variant
from einfuse._build.link import link_program
from einfuse._build.settings import Settings
from einfuse._expr.memo import compiling
from einfuse._fuse.extract import Instance
from einfuse._runtime.plan import Plan
from einfuse._schedule import ansor, calls
from einfuse._schedule.keys import kernel_key, size_names
from einfuse._schedule.legality import verify
from einfuse._schedule.nest import Nest
from einfuse._schedule.realize import realize
from einfuse._schedule.records import Record, parse_record
from einfuse._schedule.regions import tight_trips
from einfuse._schedule.steps import Step
from einfuse._schedule.whole import whole_kernel

Length = int | str  # a number, or text such as "max(n // 4, 1)" over the program's sizes
Shapes = Mapping[str, Sequence[int]]


class Schedule(Scheduled):
    """The loops of a program, as steps have changed them. Pass it to `einfuse.compile` in place of the program.

    It starts with one plain loop nest for each stage. A step changes the schedule and returns it; an illegal one
    raises an `einfuse.Error` with the reason, and changes nothing. Printing shows the loops.
    """

    def __init__(self, program: object, shapes: Shapes | None = None) -> None:
        """`program` and `shapes` are as for `einfuse.compile`."""
        with compiling():
            self._whole = whole_kernel(open_source(program).load(checked_shapes(shapes), {}))
        self._nest, self._sizes = Nest.of(self._whole.kernel), size_names(self._whole.kernel)
        self._steps: tuple[Step, ...] = ()

    @classmethod
    def from_ansor(cls, program: object, line: str | bytes, shapes: Shapes | None = None) -> Self:
        """Replay a line of an Ansor log on the computation that it was tuned for."""
        schedule = cls(program, shapes)
        importer = ansor.Importer(schedule._whole.names)
        for number, entry in enumerate(ansor.steps_in(line)):
            try:
                with compiling():
                    for step in importer.translate(number, entry, schedule._nest):
                        schedule._apply(step)
            except ScheduleError as error:
                raise ScheduleError(f"step {number} of the record, {entry}: {error}") from None
        return schedule

    @classmethod
    def from_record(cls, program: object, line: str, shapes: Shapes | None = None) -> Self:
        """Rebuild what `to_record` wrote."""
        schedule, record = cls(program, shapes), parse_record(str(line).lstrip("\ufeff"))
        if record is None or record.kind != "schedule":
            raise InputError("this is not a line that Schedule.to_record wrote, or it is of a later version")
        if record.key != kernel_key(schedule._whole.kernel):
            raise InputError("the record is of a program with other stages or shapes")
        for call in record.steps or ():
            schedule._call(*call if isinstance(call, list) else [call])
        return schedule

    def to_record(self) -> str:
        """One line of JSON."""
        steps = [calls.encode(step, self._sizes) for step in self._steps]
        return Record("schedule", kernel_key(self._whole.kernel), steps=steps).line

    def to_python(self) -> str:
        """Statements that rebuild it as `schedule`, given `einfuse`, and `program` with the same shapes."""
        made = [calls.encode(step, self._sizes) for step in self._steps]
        lines = [f"schedule.{method}({', '.join(map(repr, arguments))})" for method, *arguments in made]
        return "\n".join(["schedule = einfuse.Schedule(program)", *lines])

    @property
    def loops(self) -> dict[str, list[str]]:
        """The names of each stage's loops, outermost first. Stages come after those that they read."""
        return {block.name: [loop.name for loop in block.visible] for block in self._nest.blocks}

    def __repr__(self) -> str:
        with compiling():
            return self._nest.text(tight_trips(self._nest))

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

    def _call(self, *call: object) -> Self:
        with compiling():
            self._apply(calls.decode(call, self._nest, self._sizes))
        return self

    def _apply(self, step: Step) -> None:
        nest = step.apply(self._nest)
        verify(realize(nest))
        self._nest, self._steps = nest, (*self._steps, step)

    def _build(self, settings: Settings) -> tuple[Plan, Array]:
        whole = self._whole
        instance = Instance(whole.kernel, whole.tensors, tuple(self.loops), "its schedule ends it")
        compiled = {whole.kernel: [compile_variant(whole.kernel, Variant(self._steps), settings.target)]}
        return link_program(whole.program, [instance], compiled, settings.target, settings.threads)
