"""Stores a quantised matrix in panels of columns, so that one vector has the same word of each column's block.

The steps keep their number of bits, as planes of 8, 4, 2 and 1. Masking a word of a plane gives a group of four
neighbouring steps as bytes, and shifting it first gives the next group.
"""

import functools
import itertools
import typing
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import Axis, Index, IndexLike, as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op
from einfuse._rewrite.blocks.pattern import Quantized, period_of, range_of
from einfuse._rewrite.rewriter import divided_axis
from einfuse._runtime.memory import unload
from einfuse._tensor.interpreter import evaluate_part
from einfuse._tensor.ir import Constant, Deferred

EACH_BYTE = 0x01010101
_ELEMENTS_AT_ONCE = 1 << 19  # whose intermediate values stay in cache
_RUNS_MAPPED = 32  # after which the pages of a mapped file are given back
_SHORT_AXIS = 8  # NumPy is slow along one, so it is walked in Python


class _Plane(NamedTuple):
    """`bits` bits of each step, from `low` upward, in the words of a block from `first`."""

    low: int
    bits: int
    first: int


class Packed:
    """An element is `(stored + shift) * scale + offset`. Blocks have `length` elements, and are laid out for `dot`."""

    def __init__(self, name: str, matrix: Quantized, length: int, panel: int, dot: str) -> None:
        self.name, self.matrix, self.length, self.panel, self.dot = name, matrix, length, panel, dot
        low, high = range_of(matrix.steps)
        bits = max((high - low).bit_length(), 1)
        bits += bits == 7 or length * bits % 32 != 0
        self.bits = bits
        sizes = [size for size in (8, 4, 2, 1) if bits & size]
        lows = itertools.accumulate(sizes, initial=0)
        self._planes = [_Plane(at, size, at * length // 32) for at, size in zip(lows, sizes, strict=False)]
        self._is_signed = bits == 8 and dot == "dot_int8"
        self._words = self._packed_steps(low + 128 * self._is_signed, bits * length // 32)
        self.shift = matrix.shift + low + 128 * self._is_signed
        self._stored = functools.cache(self._store)
        self.scale, self.offset = self._stored(matrix.scale), matrix.offset and self._stored(matrix.offset)
        del self._stored

    def groups(self, column: Index, block: Index) -> Iterator[Expr]:
        """The steps of a block, as words of four bytes."""
        for group in range(self.length // 4):
            parts = []
            for low, bits, first in self._planes:
                word, shift = self._word(column, block, first + group * bits // 8), group * bits % 8 - low
                word = apply("shr" if shift > 0 else "shl", word, abs(shift)) if shift else word
                parts.append(word if bits == 8 else apply("and", word, ((1 << bits) - 1 << low) * EACH_BYTE))
            yield functools.reduce(functools.partial(apply, "or"), parts)

    def at(self, value: Expr, column: Index, depth: Index) -> Expr:
        """The scale or the offset of an element."""
        return Mapper({self.matrix.column: column, self.matrix.depth: depth}).expr(value)

    def element(self, column: Index, depth: Index) -> Expr:
        group, byte = depth % self.length // 4, depth % 4
        steps: Expr = build.const(self.shift - 128 * self._is_signed, DType.INT32)
        for low, bits, first in self._planes:
            word = self._word(column, depth // self.length, first + group // (8 // bits))
            shift = cast(build.index_value(group % (8 // bits) * bits + 8 * byte), DType.INT32)
            field = apply("and", apply("shr", word, shift), (1 << bits) - 1)
            steps = apply("add", steps, apply("xor", field, 128) if self._is_signed else apply("shl", field, low))
        value = apply("mul", cast(steps, DType.FLOAT32), self.at(self.scale, column, depth))
        return apply("add", value, self.at(self.offset, column, depth)) if self.offset else value

    def _word(self, column: Index, block: Index, number: IndexLike) -> Expr:
        return self._words[column // self.panel, block, number, column % self.panel]

    def _packed_steps(self, zero: int, words: int) -> Constant:
        matrix, panel, length = self.matrix, self.panel, self.length
        blocks, runs = (
            matrix.depth.extent.hi // length,
            self._runs(apply("sub", _lowest_byte(matrix.steps), zero % 256)),
        )

        def fill(packed: Array) -> None:
            for start, steps in runs():
                groups = steps.reshape(-1, panel, blocks, length).view(np.uint32).transpose(0, 2, 3, 1).copy()
                for low, bits, first in self._planes:
                    plane = packed.view(np.uint32)[start : start + len(groups), :, first : first + length * bits // 32]
                    fields = groups >> low & ((1 << bits) - 1) * EACH_BYTE if len(self._planes) > 1 else groups
                    for slot in range(8 // bits):
                        plane |= fields[:, :, slot :: 8 // bits] << slot * bits

        return Deferred(
            f"{self.name}_words", (-(-matrix.column.extent.hi // panel), blocks, words, panel), DType.INT32, fill
        )

    def _store(self, value: Expr) -> Expr:
        """A scale or an offset, computed from panels of the narrow numbers that it is made of."""
        if not value.vars:
            return value
        dtype = value.dtype
        if dtype.is_integer:
            low, high = range_of(value)
            dtype = next((x for x in (DType.UINT8, DType.INT8) if x.lowest <= low and high <= x.highest), dtype)
        elif isinstance(value, Op) and value.name in ("add", "sub", "mul", "neg", "cast") and not dtype.is_half:
            return build.rebuild(value, list(map(self._stored, value.args)))
        column, depth = self.matrix.column.index, self.matrix.depth
        period = period_of(value, depth)
        panels = np.concatenate([part for _, part in self._runs(cast(value, dtype), period)()]).transpose(0, 2, 1)
        with np.errstate(over="ignore"):
            if dtype is DType.FLOAT32 and np.array_equal(halves := panels.astype(np.float16), panels):
                panels = halves
        stored = Constant(f"{self.name}_scales", np.ascontiguousarray(panels))
        return cast(stored[column // self.panel, depth.index // period, column % self.panel], value.dtype)

    def _runs(self, value: Expr, period: int = 1) -> Callable[[], Iterator[tuple[int, Array]]]:
        """Gives runs of panels, each as its first and its values by panel, column and block. The last is padded."""
        column, depth = self.matrix.column, self.matrix.depth
        axes = [Axis("part", depth.extent // period)]
        count, value = axes[0].extent.hi, Mapper({depth: axes[0].index * period}).expr(value)
        while found := divided_axis(value, axes):  # which makes every read a strided view
            axis, divisor = found
            outer, inner = Axis(axis.name + "q", axis.extent // divisor), Axis(axis.name + "r", as_index(divisor))
            value = Mapper({axis: outer.index * divisor + inner.index}).expr(value)
            axes[axes.index(axis) : axes.index(axis) + 1] = [outer, inner]
        lengths = [axis.extent.hi for axis in axes]
        pieces = [[slice(n, n + 1) for n in range(x)] if x <= _SHORT_AXIS else [slice(x)] for x in lengths[1:]]
        rows = max(_ELEMENTS_AT_ONCE // count // self.panel, 1) * self.panel

        def runs() -> Iterator[tuple[int, Array]]:
            for start in range(0, column.extent.hi, rows):
                columns = range(column.extent.hi)[start : start + rows]
                values = np.zeros((-(-len(columns) // self.panel) * self.panel, *lengths), value.dtype.numpy)
                for piece in itertools.product([slice(None)], *pieces):
                    ranges = {axis: range(axis.extent.hi)[part] for axis, part in zip(axes, piece, strict=True)}
                    values[: len(columns), *piece] = evaluate_part(value, {column: columns, **ranges})
                yield start // self.panel, values.reshape(-1, self.panel, count)
                if (start // rows + 1) * period % _RUNS_MAPPED < period or columns.stop == column.extent.hi:
                    for source in value.sources:
                        unload(typing.cast(Constant, source).array)

        return runs


def _lowest_byte(value: Expr) -> Expr:
    """Of an integer, computed in bytes as far as it can be, which NumPy does several times faster."""
    if isinstance(value, Op) and all(arg.dtype.is_integer for arg in value.args):
        (low, high), places = range_of(value.args[0]), range_of(value.args[-1])
        is_short_shift = value.name in ("shl", "shr") and places[0] >= 0 and places[1] < 8
        if value.name == "cast":
            return _lowest_byte(value.args[0])
        if value.name in ("add", "sub", "mul", "and", "or") or (is_short_shift and low >= 0 and high < 256):
            return apply(value.name, *map(_lowest_byte, value.args))
    return cast(value, DType.UINT8)
