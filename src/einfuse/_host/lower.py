"""Lowers a host program to its driver: functions in the native language, and the tables of `native/records.py`.

Control flow, guards and arithmetic on sizes become code. What is only a list, such as a plan's calls, becomes data.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import assert_never

import xxhash

from einfuse._base.machine_code import object_code
from einfuse._expr.guard import Guard
from einfuse._expr.index import Index, Size
from einfuse._host import ir
from einfuse._host.arithmetic import Arithmetic
from einfuse._runtime.native import library, records
from einfuse._runtime.native.compiler import TranslationUnit
from einfuse._runtime.native.language import Symbol
from einfuse._runtime.plan import Plan
from einfuse._target.cpu import Target
from einfuse._target.host import processor_for

MODEL = "model"  # the symbol of the `records.Model`, after the prefix
_FIRST_CAPACITY = 64  # of the stacks of a loop that may end early
_TYPICAL_SIZE = 128


@functools.cache
def driver_stamp() -> str:
    """A driver's object code serves only the runtime that has the same stamp."""
    own = [Path(__file__).with_name(name) for name in ("arithmetic.py", "ir.py", "lower.py")]
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in own) + library.source_digest().encode())


def with_driver(program: ir.HostProgram) -> ir.HostProgram:
    return replace(program, driver=driver_code(program, processor_for(program.target)))


def driver_code(program: ir.HostProgram, target: Target) -> bytes:
    """It runs for microseconds, so it is not worth optimising."""
    unit = library.unit_for(target.triple)
    lower(program, unit)
    return object_code(str(unit), target.triple, library.baseline(target.triple), is_optimised=False)


def guard_statuses(program: ir.HostProgram) -> dict[Guard, int]:
    return dict(zip(program.all_guards, itertools.count(records.Status.BAD_SIZES + 1), strict=False))


def lower(
    program: ir.HostProgram, unit: TranslationUnit, prefix: str = "", statuses: Mapping[Guard, int] | None = None
) -> None:
    lowering = _Lowering(program, prefix, statuses or guard_statuses(program))
    model = lowering.model()
    unit.define_text("\n".join(lowering.functions), library.FOR_DRIVERS, prefix)
    unit.define_data(prefix + MODEL, model)


def function_text(name: str, parameters: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"def {name}({parameters}):", *lines, "return 0"])


def _attempt(call: str) -> str:
    return f"if status := {call}: return status"


class _Lowering:
    """Each body is a function, so that the text never nests deeply."""

    def __init__(self, program: ir.HostProgram, prefix: str, statuses: Mapping[Guard, int]) -> None:
        self.functions: list[str] = []
        self._program, self._prefix, self._statuses = program, prefix, statuses
        self._sizes = {size: number for number, size in enumerate(program.all_sizes)}
        self._rooms = {step.register for step in program.steps if isinstance(step, ir.MakeRoom)}

    def model(self) -> records.Model:
        program, spare = self._program, itertools.count(len(self._sizes))
        launches = {step.plan: step for step in program.steps if isinstance(step, ir.LaunchPlan)}
        before, after = ({pair[side] for pair in program.state} for side in (0, 1))

        def extent(index: Index) -> int:
            """One that is neither a number nor a size is not checked: it sets a size that nothing reads."""
            if index.value is not None:
                return index.value
            return ~self._sizes[index.atom] if isinstance(index.atom, Size) else ~next(spare)

        feeds = [
            records.Feed(
                element_bytes=x.dtype.bytes,
                rank=len(x.shape),
                extents=[*map(extent, x.shape)],
                is_state=x.name in before,
            )
            for x in program.feeds
        ]
        outputs = zip(program.main.results, program.results, strict=True)
        return records.Model(
            main=Symbol(self._prefix + self._body(program.main)),
            plan_count=len(program.plans),
            plans=[self._plan(launches[number]) for number in range(len(program.plans))],
            feed_count=len(feeds),
            feeds=feeds,
            output_count=len(program.results),
            outputs=[
                records.Output(register=register, element_bytes=x.dtype.bytes, is_state=x.name in after)
                for register, x in outputs
            ],
            size_count=next(spare),
            register_count=register_count(program),
            most_axes=most_axes(program),
        )

    def _function(self, kind: str, parameters: str, lines: Sequence[str]) -> str:
        self.functions.append(function_text(name := f"{kind}{len(self.functions)}", parameters, lines))
        return name

    def _plan(self, launch: ir.LaunchPlan) -> records.Plan:
        plan, start = self._program.plans[launch.plan], self._program.starts[launch.plan]
        places = {size.index: place for place, size in enumerate(plan.sizes)}
        outputs = {register: place for place, register in enumerate(self._program.main.results)}

        def place(index: Index) -> int:
            return places.setdefault(index, len(places))

        results = [
            records.Result(
                register=register,
                output=outputs.get(register, -1),
                element_bytes=port.dtype.bytes,
                rank=len(port.shape),
                extents=[*map(place, port.shape)],
            )
            for register, port in zip(launch.results, plan.results, strict=True)
        ]
        temporaries = [records.Temporary(bytes=place(x.bytes), first=x.first, last=x.last) for x in plan.temporaries]
        calls = list(self._calls(plan, place))
        lines: list[str] = []
        value = Arithmetic(lines, lambda size: f"values[{places[size.index]}]")
        for guard in plan.guards:
            value.check(guard, self._statuses)
        for index, number in itertools.islice(places.items(), len(plan.sizes), None):
            if index.value is None:
                lines.append(f"values[{number}] = {value(index)}")
        return records.Plan(
            evaluate=Symbol(self._prefix + self._function("evaluate", "values: Row[int]", lines)),
            value_count=len(places),
            values=[min(index.value or 0, 2**63 - 1) for index in places],
            size_count=len(plan.sizes),
            sizes=[self._sizes[size] for size in plan.sizes],
            operand_count=len(launch.operands),
            operands=[records.Operand(register=x, is_room=x in self._rooms) for x in launch.operands],
            result_count=len(results),
            results=results,
            constant_count=len(plan.constants),
            constants=[start + offset for offset in plan.constants],
            temporary_count=len(temporaries),
            temporaries=temporaries,
            call_count=len(calls),
            calls=calls,
            phase_count=1 + max((x.last for x in plan.temporaries), default=0),
        )

    def _calls(self, plan: Plan, place: Callable[[Index], int]) -> Iterator[records.Call]:
        """Within a phase the longest goes first, so that the short ones fill the gaps."""
        ranks = [(call.phase, -call.cycles.evaluate(lambda _: _TYPICAL_SIZE)) for call in plan.calls]
        for number in sorted(range(len(plan.calls)), key=ranks.__getitem__):
            call = plan.calls[number]
            yield records.Call(
                kernel=Symbol(plan.codes[call.code].symbol),
                slots=call.slots,
                number=number,
                phase=call.phase,
                tasks=place(call.tasks),
                scratch_bytes=place(call.scratch_bytes),
                cycles=place(call.cycles),
            )

    def _body(self, body: ir.Body) -> str:
        lines = ["sizes, registers = context.sizes, context.registers"]
        for step in body.steps:
            self._step(step, lines, Arithmetic(lines, lambda size: f"sizes[{self._sizes[size]}]"))
        return self._function("body", "context: Context", lines)

    def _step(self, step: ir.Step, lines: list[str], value: Arithmetic) -> None:
        match step:
            case ir.LaunchPlan(plan):
                lines.append(_attempt(f"launch_plan(context, {plan})"))
            case ir.ReadSize(size, register, axis):
                found = "cast(Row[int], {}.data)[0]" if axis is None else f"{{}}.shape[{axis}]"
                lines.append(f"sizes[{self._sizes[size]}] = {found.format(f'registers[{register}]')}")
            case ir.Check(guards):
                for guard in guards:
                    value.check(guard, self._statuses)
            case ir.Draw(register, seed):
                key = "fresh_key(context)" if seed is None else f"seeded_key(context, {register}, {seed % 2**64})"
                lines.append(_attempt(f"set_scalar(registers[{register}], {key})"))
            case ir.MakeRoom(register, source, axis, kept, length, capacity):
                extents = f"{axis}, {value(kept)}, {value(length)}"
                lines.append(_attempt(f"make_room(registers[{register}], registers[{source}], {extents})"))
                lines.append(f"sizes[{self._sizes[capacity]}] = capacity_of(registers[{register}])")
            case ir.DropAxes(register, source, rank):
                lines += [*_moves([register], [source]), _attempt(f"drop_axes(registers[{register}], {value(rank)})")]
            case ir.If(condition, then, otherwise, results):
                for opening, side in ((f"if {value(condition)}:", then), ("else:", otherwise)):
                    inside = [_attempt(f"{self._body(side)}(context)"), *_moves(results, side.results)]
                    lines += [opening, *(f"    {line}" for line in inside)]
            case ir.Repeat():
                self._repeat(step, lines, value)
            case _:
                assert_never(step)

    def _repeat(self, step: ir.Repeat, lines: list[str], value: Arithmetic) -> None:
        """Between trips the states are in the loop's results, since the body may give back its own in any order."""
        count, trips = len(step.states), value(step.trips)
        states, stacks = step.results[:count], step.results[count:]
        inner = {x.size for x in ir.walk(step.body) if isinstance(x, ir.ReadSize)}
        for stack, port in zip(stacks, step.slices, strict=True):
            lines.append(_attempt(f"start_stack(registers[{stack}], {port.dtype.bytes}, {1 + len(port.shape)})"))
            for axis, extent in enumerate(port.shape, 1):
                known = f"max({value(extent)}, 0)" if inner.isdisjoint(extent.vars) else 0
                lines.append(f"registers[{stack}].shape[{axis}] = {known}")
        expected = f"min({trips}, {_FIRST_CAPACITY})" if step.is_conditional else trips
        slices = zip(stacks, step.body.results[count:], strict=True)
        inside = [
            *([f"if not load_byte(registers[{states[0]}].data): break"] if step.is_conditional else []),
            _attempt("begin_trip(context)"),
            _attempt(f"set_scalar(registers[{step.counter}], trip)"),
            *_moves(step.states, states),
            _attempt(f"{self._body(step.body)}(context)"),
            *_moves(states, step.body.results[:count]),
            *(_attempt(f"push(context, {stack}, {source}, {expected})") for stack, source in slices),
        ]
        lines += [*_moves(states, step.initial), f"for trip in range({trips}):", *(f"    {line}" for line in inside)]


def _moves(targets: Sequence[int], sources: Sequence[int]) -> list[str]:
    return [f"share(registers[{target}], registers[{source}])" for target, source in zip(targets, sources, strict=True)]


def register_count(program: ir.HostProgram) -> int:
    written = [len(program.feeds) - 1]
    for step in program.steps:
        written += [getattr(step, "register", 0), *getattr(step, "results", ())]
        written += [step.counter, *step.states] if isinstance(step, ir.Repeat) else []
    return 1 + max(written)


def most_axes(program: ir.HostProgram) -> int:
    ports = [*program.feeds, *program.results, *(port for plan in program.plans for port in plan.results)]
    stacks = [1 + len(port.shape) for step in program.steps if isinstance(step, ir.Repeat) for port in step.slices]
    return max([0, *stacks, *(len(port.shape) for port in ports)])
