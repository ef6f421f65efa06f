"""Builds the text of one LLVM function, in nested scopes so that a value can be placed outside the loops it ignores."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from einfuse._base.dtypes import DType, Number

_FLOATS = {DType.FLOAT16: "half", DType.FLOAT32: "float", DType.FLOAT64: "double"}


def element_type(dtype: DType) -> str:
    """In registers. In memory a bool takes a byte. A bfloat16 is held as its bits."""
    return "i1" if dtype is DType.BOOL else _FLOATS.get(dtype) or f"i{dtype.bits}"


def type_name(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def mangled(element: str, width: int) -> str:
    """A type as it appears in the name of an overloaded intrinsic."""
    short = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return short if width == 1 else f"v{width}{short}"


class Value(NamedTuple):
    """An operand, which exists from scope number `level` inward."""

    text: str
    element: str
    width: int = 1
    level: int = 0

    @property
    def type(self) -> str:
        return type_name(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def constant(value: Number, element: str) -> Value:
    if element == "half":
        return Value(f"0xH{struct.pack('>e', value).hex().upper()}", element)
    if element in ("float", "double"):
        return Value(f"0x{struct.pack('>d', value).hex().upper()}", element)
    return Value(str(int(value)), element)


def constant_vector(values: list[int], element: str) -> Value:
    return Value(f"<{', '.join(f'{element} {value}' for value in values)}>", element, len(values))


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    cached: list[Hashable] = field(default_factory=list)


class Text:
    """Instructions go to the innermost scope, or to the end of an outer one, which is just before the inner starts."""

    def __init__(self) -> None:
        self.allocas: list[str] = []
        self.declarations: set[str] = set()
        self.cache: dict[Any, Value] = {}
        self._scopes = [_Scope()]
        self._count = 0

    @property
    def level(self) -> int:
        return len(self._scopes) - 1

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, *lines: str) -> None:
        self._scopes[-1].lines += lines

    def open(self) -> None:
        self._scopes.append(_Scope())

    def close(self) -> list[str]:
        scope = self._scopes.pop()
        for key in scope.cached:
            self.cache.pop(key, None)
        return scope.lines

    def remember(self, key: Hashable, value: Value) -> Value:
        self.cache[key] = value
        self._scopes[value.level].cached.append(key)
        return value

    def here(self, instruction: str, element: str, width: int = 1) -> Value:
        """An instruction that must stay where it is."""
        name = self.fresh("%v")
        self._scopes[-1].lines.append(f"{name} = {instruction}")
        return Value(name, element, width, len(self._scopes) - 1)

    def pure(self, instruction: str, element: str, width: int, *operands: Value) -> Value:
        """An instruction with no effect: emitted once, in the outermost scope that has its operands."""
        found = self.cache.get(instruction)
        if found is None:
            level, name = max([operand.level for operand in operands]), self.fresh("%v")
            self._scopes[level].lines.append(f"{name} = {instruction}")
            found = self.remember(instruction, Value(name, element, width, level))
        return found

    def alloca(self, type_: str) -> Value:
        name = self.fresh("%s")
        self.allocas.append(f"{name} = alloca {type_}, align 64")
        return Value(name, "ptr")

    def splat(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        if not value.text.startswith("%"):
            return Value(f"splat ({value})", value.element, width)
        vector = type_name(value.element, width)
        first = self.pure(f"insertelement {vector} poison, {value}, i64 0", value.element, width, value)
        spread = f"shufflevector {first}, {vector} poison, <{width} x i32> zeroinitializer"
        return self.pure(spread, value.element, width, first)

    def alike(self, *values: Value) -> list[Value]:
        """The values at one width."""
        width = max([value.width for value in values])
        return [self.splat(value, width) for value in values]

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        a, b = self.alike(a, b)
        return self.pure(f"{opcode} {a}, {b.text}", "i1" if "cmp" in opcode else a.element, a.width, a, b)

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        return self.pure(f"{opcode} {value} to {type_name(element, value.width)}", element, value.width, value)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        _, a, b = self.alike(condition, a, b)
        return self.pure(f"select {condition}, {a}, {b}", a.element, a.width, condition, a, b)

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        if len(picks) == 1:
            return self.pure(f"extractelement {a}, i64 {picks[0]}", a.element, 1, a)
        return self.pure(f"shufflevector {a}, {b}, {constant_vector(picks, 'i32')}", a.element, len(picks), a, b)

    def first_lane(self, value: Value) -> Value:
        return value if value.width == 1 else self.shuffle(value, value, [0])

    def call(self, result: str, name: str, *args: Value) -> str:
        """The text of a call, with its callee declared."""
        self.declarations.add(f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def intrinsic(self, name: str, *values: Value) -> Value:
        """An element-wise intrinsic whose operands and result have one type."""
        args = self.alike(*values)
        first = args[0]
        call = self.call(first.type, f"llvm.{name}.{mangled(first.element, first.width)}", *args)
        return self.pure(call, first.element, first.width, *args)

    def any_lane(self, mask: Value) -> Value:
        if mask.width == 1:
            return mask
        return self.pure(self.call("i1", f"llvm.vector.reduce.or.v{mask.width}i1", mask), "i1", 1, mask)
