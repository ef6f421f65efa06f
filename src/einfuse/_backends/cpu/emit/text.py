"""Builds the text of one LLVM function, in nested scopes so that a value can be placed outside the loops it ignores."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Hashable
from typing import Any

from einfuse._base.dtypes import DType, Number

_FLOATS = {DType.FLOAT32: "float", DType.FLOAT64: "double"}


def element_type(dtype: DType) -> str:
    """In registers. In memory a bool takes a byte. A 16-bit float is held as its bits."""
    return "i1" if dtype is DType.BOOL else _FLOATS.get(dtype) or f"i{dtype.bits}"


def type_name(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def mangled(element: str, width: int) -> str:
    """A type as it appears in the name of an overloaded intrinsic."""
    short = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return short if width == 1 else f"v{width}{short}"


class Value:
    """An operand, which exists from scope number `level` inward."""

    __slots__ = ("element", "level", "text", "type", "typed", "width")

    def __init__(self, text: str, element: str, width: int = 1, level: int = 0) -> None:
        self.text, self.element, self.width, self.level = text, element, width, level
        self.type = element if width == 1 else f"<{width} x {element}>"
        self.typed = f"{self.type} {text}"

    def __str__(self) -> str:
        return self.typed


def constant(value: Number, element: str) -> Value:
    if element in ("float", "double"):
        return Value(f"0x{struct.pack('>d', value).hex().upper()}", element)
    return Value(str(int(value)), element)


def constant_vector(values: list[int], element: str) -> Value:
    return Value(f"<{', '.join(f'{element} {value}' for value in values)}>", element, len(values))


class _Scope:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.cached: list[Hashable] = []


class Text:
    """Instructions go to the innermost scope, or to the end of an outer one, which is just before the inner starts."""

    def __init__(self) -> None:
        self.allocas: list[str] = []
        self.declarations: set[str] = set()
        self.cache: dict[Any, Value] = {}
        self.level, self.label = 0, "entry"  # of the innermost scope, and of the basic block that it has reached
        self._scopes = [_Scope()]
        self._numbers = itertools.count()
        self._callees: dict[tuple[str, str], str] = {}

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, *lines: str) -> None:
        self._scopes[-1].lines += lines

    def begin_block(self, label: str) -> None:
        self.label = label
        self.line(f"{label}:")

    def open(self) -> None:
        self._scopes.append(_Scope())
        self.level += 1

    def close(self) -> list[str]:
        scope = self._scopes.pop()
        self.level -= 1
        for key in scope.cached:
            self.cache.pop(key, None)
        return scope.lines

    def remember(self, key: Hashable, value: Value) -> Value:
        self.cache[key] = value
        self._scopes[value.level].cached.append(key)
        return value

    def here(self, instruction: str, element: str, width: int = 1) -> Value:
        """An instruction that must stay where it is."""
        name = f"%v{next(self._numbers)}"
        self._scopes[-1].lines.append(f"{name} = {instruction}")
        return Value(name, element, width, self.level)

    def pure(self, instruction: str, element: str, width: int, *operands: Value) -> Value:
        """An instruction with no effect: emitted once, in the outermost scope that has its operands."""
        found = self.cache.get(instruction)
        if found is None:
            level, name = 0, f"%v{next(self._numbers)}"
            for operand in operands:
                if operand.level > level:
                    level = operand.level
            scope = self._scopes[level]
            scope.lines.append(f"{name} = {instruction}")
            scope.cached.append(instruction)
            found = self.cache[instruction] = Value(name, element, width, level)
        return found

    def alloca(self, type_: str) -> Value:
        name = self.fresh("%s")
        self.allocas.append(f"{name} = alloca {type_}, align 64")
        return Value(name, "ptr")

    def splat(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        if found := self.cache.get(key := (value.typed, width)):
            return found
        if value.text[0] != "%":
            return self.remember(key, Value(f"splat ({value.typed})", value.element, width))
        vector = type_name(value.element, width)
        first = self.pure(f"insertelement {vector} poison, {value.typed}, i64 0", value.element, width, value)
        spread = f"shufflevector {first.typed}, {vector} poison, <{width} x i32> zeroinitializer"
        return self.remember(key, self.pure(spread, value.element, width, first))

    def alike(self, *values: Value) -> list[Value]:
        """The values at one width."""
        width = max([value.width for value in values])
        return [value if value.width == width else self.splat(value, width) for value in values]

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        if a.width != b.width:
            a, b = self.alike(a, b)
        return self.pure(f"{opcode} {a.typed}, {b.text}", "i1" if "cmp" in opcode else a.element, a.width, a, b)

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        if element == value.element:
            return value
        return self.pure(f"{opcode} {value.typed} to {type_name(element, value.width)}", element, value.width, value)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        _, a, b = self.alike(condition, a, b)
        return self.pure(f"select {condition.typed}, {a.typed}, {b.typed}", a.element, a.width, condition, a, b)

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
        if (callee := self._callees.get((name, first.type))) is None:
            call = self.call(first.type, f"llvm.{name}.{mangled(first.element, first.width)}", *args)
            callee = self._callees[name, first.type] = call.partition("(")[0]
        return self.pure(f"{callee}({', '.join([arg.typed for arg in args])})", first.element, first.width, *args)

    def any_lane(self, mask: Value) -> Value:
        if mask.width == 1:
            return mask
        return self.pure(self.call("i1", f"llvm.vector.reduce.or.v{mask.width}i1", mask), "i1", 1, mask)
