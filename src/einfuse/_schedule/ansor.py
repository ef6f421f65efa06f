"""Reads a line of an Ansor (TVM `auto_scheduler`) log as steps. Ansor's numbering by position ends here."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from einfuse._base.errors import InputError, ScheduleError
from einfuse._schedule import steps
from einfuse._schedule.legality import LONGEST_VECTOR_LOOP
from einfuse._schedule.nest import Kind, Loop, Nest
from einfuse._schedule.steps import Step

_KINDS = (
    *(Kind.SERIAL, Kind.UNROLL, Kind.VECTOR, Kind.PARALLEL, Kind.VIRTUAL_THREAD),
    *(Kind.BLOCK_X, Kind.THREAD_X, Kind.BLOCK_Y, Kind.THREAD_Y, Kind.BLOCK_Z, Kind.THREAD_Z),
)
_EXPANDED_AT_ONCE = 16


def steps_in(line: str | bytes) -> list[Any]:
    try:
        record = json.loads(line.lstrip("\ufeff") if isinstance(line, str) else line)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"an Ansor record is one line of JSON, and this is not: {error}") from None
    match record:
        case {"i": [_, [[], list(found)]]}:
            return found
    raise InputError('this is not an Ansor record, which has the form {"i": [task, [[], steps]], ...}')


class Importer:
    """`stages` names the tensors in Ansor's order: inputs too, and each after its operands."""

    def __init__(self, stages: Sequence[str]) -> None:
        self.stages = list(stages)
        self._splits: dict[int, tuple[str, str]] = {}

    def translate(self, number: int, entry: Any, nest: Nest) -> Iterator[Step]:
        """The steps for the record's step `number`, given the nest after those before it."""
        match entry:
            case [str(code), int(position), *arguments]:
                stage = self._stage(position)
            case _:
                raise ScheduleError("it is malformed")

        def loop(place: Any, owner: str = stage) -> Loop:
            loops = nest[owner].visible
            if place not in range(len(loops)):
                raise ScheduleError(f"{owner} has {len(loops)} loops, so none has the number {place}")
            return loops[int(place)]

        match code, *arguments:
            case "SP", place, _, list(lengths), inner if all(isinstance(length, int) for length in lengths):
                self._splits[number] = stage, loop(place).name
                yield steps.Split(stage, loop(place).name, tuple(lengths), not inner)
            case "FSP", place, source, int(levels):
                yield steps.FollowSplit(stage, loop(place).name, self._split(source), levels)
            case "FFSP", place, list(sources), int(level), inner:
                yield steps.FollowFusedSplit(
                    stage, loop(place).name, tuple(map(self._split, sources)), level, not inner
                )
            case "FU", list(places):
                names = tuple(loop(place).name for place in places)
                yield from [steps.Fuse(stage, names)] if len(names) > 1 else []
            case "RE", list(places):
                yield steps.Reorder(stage, tuple(loop(place).name for place in places))
            case "AN", place, int(kind) if kind in range(len(_KINDS)):
                yield from _annotated(nest, stage, loop(place), _KINDS[kind])
            case "PR", place, str(text):
                name, _, value = text.partition("$")
                yield steps.Pragma(stage, loop(place).name, name, int(value[:9]) if value.isdecimal() else -1)
            case "SA", place, int(factor), int(offset):
                yield steps.StorageAlign(stage, loop(place).axis, factor, offset)
            case "CA", host, place:
                yield steps.ComputeAt(stage, self._stage(host), loop(place, self._stage(host)).name)
            case ("CI",):
                yield steps.Inline(stage)
            case ("CR",):
                yield steps.ComputeRoot(stage)
            case "CHR", str(scope), list(readers):
                names = tuple(map(self._stage, readers))
                yield steps.CacheRead(stage, names, self._insert(position + 1, stage, scope), scope)
            case "CHW", str(scope):
                yield steps.CacheWrite(stage, self._insert(position, stage, scope), scope)
            case "RF", place, int(at):
                factored = loop(place)
                pieces = [piece for piece in nest[stage].visible if piece.axis == factored.axis]
                if len(pieces) != 2 or nest[stage].fusion_of(factored.name):
                    raise ScheduleError("rfactor must follow the split of a whole reduction axis in two")
                name = self._insert(position, stage, "rf")
                yield steps.Rfactor(stage, factored.axis, pieces[0].step, name, at, factored is pieces[1])
            case _:
                raise ScheduleError("it is malformed, or of a kind that cannot be replayed")

    def _stage(self, number: Any) -> str:
        if number not in range(len(self.stages)):
            raise ScheduleError(f"there is no stage {number}; the program has {dict(enumerate(self.stages))}")
        return self.stages[int(number)]

    def _split(self, number: Any) -> tuple[str, str]:
        if not isinstance(number, int) or number not in self._splits:
            raise ScheduleError(f"step {number} is not an earlier split")
        return self._splits[number]

    def _insert(self, position: int, stage: str, suffix: str) -> str:
        name = f"{stage}_{suffix}"
        while name in self.stages:
            name += "_"
        self.stages.insert(position, name)
        return name


def _annotated(nest: Nest, stage: str, loop: Loop, kind: Kind) -> Iterator[Step]:
    """Ansor knows an attached stage's loops by its region, and a step here by the whole stage, which may be long."""
    is_long = loop.trips.value is None or loop.trips.value > LONGEST_VECTOR_LOOP
    if kind in (Kind.VECTOR, Kind.UNROLL) and is_long and loop is nest[stage].visible[-1]:
        yield steps.Split(stage, loop.name, _EXPANDED_AT_ONCE)
        yield steps.Annotate(stage, loop.name + "i", kind)
    else:
        yield steps.Annotate(stage, loop.name, kind)
