"""What a file of records changes in a build: the steps of some kernels, and some decisions about the graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from einfuse._base.errors import InputError, ScheduleError
from einfuse._runtime.plan import RecordUse
from einfuse._target.gpu import AnyTarget

if TYPE_CHECKING:
    from einfuse._schedule.records import Record
    from einfuse._schedule.steps import Step
    from einfuse._tensor.ir import Stage
    from einfuse._tensor.kernel import Kernel


class Question(NamedTuple):
    """A decision that a pass took. `origins` has those of each stage that it concerns."""

    topic: str
    key: str
    default: int
    options: tuple[int, ...]
    origins: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Tuning:
    """`choices` has the stored steps by kernel, None for the default. A search reads the `questions` asked."""

    choices: Mapping[str, list[list[object]] | None] = field(default_factory=dict)
    decisions: Mapping[str, int | None] = field(default_factory=dict)
    questions: list[Question] | None = None

    @staticmethod
    def of(records: Sequence[Record], target: AnyTarget, threads: int) -> Tuning:
        """For each key, the latest record that is for this target and number of threads."""
        from einfuse._schedule.records import for_machine

        ours = sorted(for_machine(records, target, threads), key=lambda record: (record.time, record.line))
        choices = {record.key: record.steps for record in ours if record.kind == "choice"}
        return Tuning(choices, {record.key: record.value for record in ours if record.kind == "decision"})

    @staticmethod
    def read(path: object, target: AnyTarget, threads: int) -> Tuning:
        from einfuse._schedule.records import read_records

        return Tuning.of(read_records(records_path(path), trials=False), target, threads)

    def decide(self, topic: str, stages: Sequence[Stage], default: int, options: tuple[int, ...]) -> int:
        if not self.decisions and self.questions is None:
            return default
        from einfuse._schedule.keys import stage_key

        key = stage_key(topic, stages)
        if self.questions is not None:
            self.questions.append(Question(topic, key, default, options, tuple(stage.origins for stage in stages)))
        value = self.decisions.get(key)
        return value if value is not None and value in options else default

    def recorded(
        self, kernels: Sequence[Kernel], target: AnyTarget
    ) -> tuple[dict[Kernel, tuple[Step, ...] | None], list[str]]:
        """The kernels that have a record, and for each record that no longer replays, the reason."""
        from einfuse._schedule.calls import stored_steps
        from einfuse._schedule.keys import kernel_key

        found, stale = dict["Kernel", "tuple[Step, ...] | None"](), []
        for kernel in kernels if self.choices else ():
            if (key := kernel_key(kernel)) in self.choices:
                calls = self.choices[key]
                try:
                    found[kernel] = None if calls is None else stored_steps(kernel, calls, target)
                except ScheduleError as error:
                    stale.append(f"{key}: {error}")
        return found, stale


def records_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"records must be the path of a file, not {path!r}")
    return Path(path)


def describe_use(use: RecordUse, path: object) -> str:
    text = f"{use.hits} of {use.hits + use.misses} distinct kernels have a record in {path}"
    hint = "; a record is for one kernel at its shapes, one processor and one number of threads" * (not use.hits)
    return text + hint + "".join(f"\nThe record no longer applies for {reason}" for reason in use.stale)
