"""Describes a host program as JSON. Every key is spelt out here, so renaming a class or a field changes no file."""

from collections.abc import Sequence
from typing import Any, assert_never

from einfuse._base.errors import UnsupportedError
from einfuse._expr.guard import Guard
from einfuse._expr.index import Atom, Binary, FloorDiv, Index, Max, Min, Mod, Size
from einfuse._host.ir import Body, Check, Draw, DropAxes, HostProgram, If, LaunchPlan, MakeRoom, ReadSize, Repeat, Step
from einfuse._host.lower import driver_stamp, with_driver
from einfuse._runtime.driver import runtime_code, runtime_key
from einfuse._runtime.plan import Call, Code, Plan, Port
from einfuse._target.host import processor_for

Json = dict[str, Any]
OPERATIONS: dict[type[Binary], str] = {FloorDiv: "div", Mod: "mod", Min: "min", Max: "max"}


def encode(programs: Sequence[HostProgram]) -> tuple[Json, bytes]:
    """The description, and the code that its spans point into."""
    code = bytearray()
    variants = [_variant(program, code) for program in programs]
    return {
        "variants": variants,
        "runtime": {"key": runtime_key(), "object": _Encoder(code).span(runtime_code())},
    }, bytes(code)


def _variant(program: HostProgram, code: bytearray) -> Json:
    if program.target.is_device:
        raise UnsupportedError("only a module for a CPU can be saved")
    target = processor_for(program.target)
    encoder, driver = _Encoder(code), program.driver or with_driver(program).driver
    host = {"main": encoder.body(program.main), "state": program.state, "overridable": program.overridable}
    variant: Json = {
        "target": {"triple": target.triple, "cpu": target.cpu, "tune": target.tune, "features": target.features},
        "threads": program.threads,
        "all_cores": program.takes_all_cores,
        "plans": [encoder.plan(*part) for part in zip(program.plans, program.starts, strict=True)],
        "host": encoder.interface(program) | host,
        "driver": {"stamp": driver_stamp(), "object": encoder.span(driver)},
        "values": encoder.values,
    }
    if unpacking := program.unpacking:
        variant["unpacking"] = {
            "bytes": unpacking.weight_bytes,
            "copies": unpacking.copies,
            "program": unpacking.program and _variant(unpacking.program, code),
            "weights": unpacking.program_weights,
            "sources": unpacking.sources,
            "targets": unpacking.targets,
        }
    return variant


class _Encoder:
    def __init__(self, code: bytearray) -> None:
        self.values: list[list[Any]] = []
        self.code = code
        self._numbers: dict[Index | Atom, int] = {}

    def value(self, node: Index | Atom) -> int:
        """Its place in `values`, where it follows its operands."""
        if isinstance(node, Index):
            node = node.atom or node
        if node not in self._numbers:
            entry: list[Any]
            if isinstance(node, Index):
                entry = ["sum", *([factor, *map(self.value, atoms)] for atoms, factor in node.all_terms)]
            elif isinstance(node, Binary):
                entry = [OPERATIONS[type(node)], self.value(node.a), self.value(node.b)]
            else:
                assert isinstance(node, Size)
                entry = ["size", node.name]
            self._numbers[node] = len(self.values)
            self.values.append(entry)
        return self._numbers[node]

    def span(self, data: bytes) -> list[int]:
        self.code += data
        return [len(self.code) - len(data), len(self.code)]

    def port(self, port: Port) -> Json:
        return {"name": port.name, "dtype": port.dtype.value, "shape": [*map(self.value, port.shape)]}

    def guard(self, guard: Guard) -> Json:
        return {"nonneg": self.value(guard.nonneg), "message": guard.message, "shown": [*map(self.value, guard.shown)]}

    def interface(self, plan: Plan | HostProgram) -> Json:
        return {
            "inputs": [*map(self.port, plan.feeds)],
            "outputs": [*map(self.port, plan.results)],
            "guards": [*map(self.guard, plan.guards)],
        }

    def plan(self, plan: Plan, weights_start: int) -> Json:
        return self.interface(plan) | {
            "sizes": [size.name for size in plan.sizes],
            "weights": weights_start,
            "constants": plan.constants,
            "temporaries": [{"bytes": self.value(x.bytes), "first": x.first, "last": x.last} for x in plan.temporaries],
            "functions": [*map(self.function, plan.codes)],
            "calls": [*map(self.call, plan.calls)],
            "records": {"hits": plan.records.hits, "misses": plan.records.misses, "stale": plan.records.stale},
        }

    def function(self, code: Code) -> Json:
        spans = {"object": self.span(code.binary), "source": self.span(code.source)}
        return {"symbol": code.symbol, "schedule": code.schedule} | spans

    def call(self, call: Call) -> Json:
        return {
            "function": call.code,
            "slots": call.slots,
            "phase": call.phase,
            "tasks": self.value(call.tasks),
            "scratch": self.value(call.scratch_bytes),
            "cycles": self.value(call.cycles),
            "nodes": call.origins,
        }

    def body(self, body: Body) -> Json:
        return {"steps": [*map(self.step, body.steps)], "results": body.results}

    def step(self, step: Step) -> Json:
        match step:
            case LaunchPlan(plan, operands, results):
                return {"step": "launch", "plan": plan, "operands": operands, "results": results}
            case MakeRoom(register, source, axis, kept, length, capacity):
                extents = {"kept": self.value(kept), "length": self.value(length), "capacity": capacity.name}
                return {"step": "make_room", "register": register, "source": source, "axis": axis} | extents
            case DropAxes(register, source, rank):
                return {"step": "drop_axes", "register": register, "source": source, "rank": self.value(rank)}
            case ReadSize(size, register, axis):
                return {"step": "read_size", "size": size.name, "register": register, "axis": axis}
            case Check(guards):
                return {"step": "check", "guards": [*map(self.guard, guards)]}
            case Draw(register, seed):
                return {"step": "draw", "register": register, "seed": seed}
            case If(condition, then, otherwise, results):
                sides = {"then": self.body(then), "else": self.body(otherwise)}
                return {"step": "if", "condition": self.value(condition), "results": results} | sides
            case Repeat():
                return {
                    "step": "repeat",
                    "trips": self.value(step.trips),
                    "conditional": step.is_conditional,
                    "counter": step.counter,
                    "initial": step.initial,
                    "states": step.states,
                    "slices": [*map(self.port, step.slices)],
                    "body": self.body(step.body),
                    "results": step.results,
                }
            case _:
                assert_never(step)
