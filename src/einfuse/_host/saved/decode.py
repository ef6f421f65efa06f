"""Builds a host program from its description. What only `einfuse explain` needs is not stored, and comes back empty."""

from dataclasses import replace
from typing import Any

from einfuse._base.dtypes import DType
from einfuse._expr.guard import Guard
from einfuse._expr.index import ZERO, Index, Size, product
from einfuse._host.ir import (
    Body,
    Check,
    Draw,
    DropAxes,
    HostProgram,
    If,
    LaunchPlan,
    MakeRoom,
    ReadSize,
    Repeat,
    Step,
    Unpacking,
)
from einfuse._host.lower import driver_stamp
from einfuse._host.saved.encode import OPERATIONS, Json
from einfuse._runtime.plan import Call, Code, Plan, Port, RecordUse, Temporary
from einfuse._target import cpu

_ATOMS = {name: kind for kind, name in OPERATIONS.items()}


def decode(variant: Json, code: memoryview) -> HostProgram:
    """A driver that another release made is dropped, to be lowered again."""
    decoder, host, driver = _Decoder(variant, code), variant["host"], variant.get("driver", {})
    return HostProgram(
        decoder.target,
        decoder.threads,
        *decoder.interface(host),
        plans=tuple(map(decoder.plan, variant["plans"])),
        starts=tuple(plan["weights"] for plan in variant["plans"]),
        main=decoder.body(host["main"]),
        state=tuple((before, after) for before, after in host["state"]),
        overridable=tuple(host["overridable"]),
        driver=bytes(code[slice(*driver["object"])]) if driver.get("stamp") == driver_stamp() else b"",
        takes_all_cores=variant["all_cores"],
        unpacking=_unpacking(variant["unpacking"], code) if "unpacking" in variant else None,
    )


def _unpacking(entry: Json, code: memoryview) -> Unpacking:
    copies, program = tuple((a, b, length) for a, b, length in entry["copies"]), entry["program"]
    offsets = entry["weights"], tuple(entry["sources"]), tuple(entry["targets"])
    return Unpacking(entry["bytes"], copies, program and decode(program, code), *offsets)


def _family(target: Json) -> cpu.Target:
    return next((x for x in (cpu.AVX512, cpu.AVX2, cpu.SSE4) if x.cpu == target["cpu"]), cpu.NEON)


class _Decoder:
    def __init__(self, description: Json, code: memoryview) -> None:
        target = description["target"]
        # The other fields guide only the compiler.
        names = {name: target[name] for name in ("triple", "cpu", "tune")}
        self.target = replace(_family(target), features=tuple(target["features"]), **names)
        self.threads: int = description["threads"]
        self._code, self._values = code, list[Index]()
        for entry in description["values"]:
            self._values.append(self._value(*entry))

    def _value(self, kind: str, *operands: Any) -> Index:
        if kind == "size":
            return Size(*operands).index
        if kind == "sum":
            return sum((product(self.values(places)) * factor for factor, *places in operands), ZERO)
        # Not simplified again: that assumes divisors to be positive, which empty tensors break.
        return _ATOMS[kind](*(self._values[place] for place in operands)).index

    def values(self, places: list[int]) -> tuple[Index, ...]:
        return tuple(self._values[place] for place in places)

    def ports(self, ports: list[Json]) -> tuple[Port, ...]:
        return tuple(Port(port["name"], DType(port["dtype"]), self.values(port["shape"])) for port in ports)

    def guards(self, guards: list[Json]) -> tuple[Guard, ...]:
        return tuple(Guard(self._values[x["nonneg"]], x["message"], self.values(x["shown"])) for x in guards)

    def interface(self, plan: Json) -> tuple[tuple[Port, ...], tuple[Port, ...], tuple[Guard, ...]]:
        return self.ports(plan["inputs"]), self.ports(plan["outputs"]), self.guards(plan["guards"])

    def plan(self, plan: Json) -> Plan:
        records = plan["records"]
        return Plan(
            self.target,
            self.threads,
            *self.interface(plan),
            constants=tuple(plan["constants"]),
            temporaries=tuple(Temporary(self._values[x["bytes"]], x["first"], x["last"]) for x in plan["temporaries"]),
            codes=tuple(map(self.function, plan["functions"])),
            calls=tuple(map(self.call, plan["calls"])),
            sizes=tuple(map(Size, plan["sizes"])),
            records=RecordUse(records["hits"], records["misses"], tuple(records["stale"])),
        )

    def function(self, function: Json) -> Code:
        binary, source = (bytes(self._code[slice(*function[span])]) for span in ("object", "source"))
        return Code(function["symbol"], binary, source, stages="", schedule=function["schedule"])

    def call(self, call: Json) -> Call:
        return Call(
            code=call["function"],
            slots=tuple(call["slots"]),
            phase=call["phase"],
            tasks=self._values[call["tasks"]],
            scratch_bytes=self._values[call["scratch"]],
            cycles=self._values[call["cycles"]],
            flops=ZERO,
            traffic=ZERO,
            origins=tuple(call["nodes"]),
            boundary="",
        )

    def body(self, body: Json) -> Body:
        return Body(tuple(map(self.step, body["steps"])), tuple(body["results"]))

    def step(self, step: Json) -> Step:
        results = tuple(step.get("results", ()))
        match step["step"]:
            case "launch":
                return LaunchPlan(step["plan"], tuple(step["operands"]), results)
            case "make_room":
                kept, length = self.values([step["kept"], step["length"]])
                return MakeRoom(step["register"], step["source"], step["axis"], kept, length, Size(step["capacity"]))
            case "drop_axes":
                return DropAxes(step["register"], step["source"], self._values[step["rank"]])
            case "read_size":
                return ReadSize(Size(step["size"]), step["register"], step["axis"])
            case "check":
                return Check(self.guards(step["guards"]))
            case "draw":
                return Draw(step["register"], step["seed"])
            case "if":
                return If(self._values[step["condition"]], self.body(step["then"]), self.body(step["else"]), results)
            case "repeat":
                return Repeat(
                    trips=self._values[step["trips"]],
                    is_conditional=step["conditional"],
                    counter=step["counter"],
                    initial=tuple(step["initial"]),
                    states=tuple(step["states"]),
                    slices=self.ports(step["slices"]),
                    body=self.body(step["body"]),
                    results=results,
                )
        raise ValueError(f"unknown step {step['step']!r}")
