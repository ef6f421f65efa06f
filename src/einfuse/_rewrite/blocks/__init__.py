"""Turns products of operands that are quantised by blocks into integer dot products, scaled once for each block.

    y[m, n] = sum over k of (q[m, k] * s[m, k // 32]) * (w[n, k] * t[n, k // 32])
    ->  sum over b of float32(dot(q[m, b, 0], w[n, b, 0]) + ... + dot(q[m, b, 7], w[n, b, 7])) * (s[m, b] * t[n, b])

A block is one term, so its integer total stays in a register, and the sum is a contraction like any other.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import ONE, ZERO, Axis, Index, as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source
from einfuse._ops.builder import Builder
from einfuse._ops.quantization import ACTIVATIONS_A_BLOCK, rounded_by_blocks
from einfuse._rewrite.affine import affine_of, is_zero
from einfuse._rewrite.blocks.packing import EACH_BYTE, Packed
from einfuse._rewrite.blocks.pattern import SHORTEST_BLOCK, Quantized, matrix_of, period_of, quantized
from einfuse._rewrite.integers import integer_product
from einfuse._rewrite.rewriter import Form, Rewriter, as_written
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.ir import Program, Reducer, Stage, indices_of, tensor_of


@dataclass(frozen=True)
class _Product:
    """Factor number `side` of the stage is `weights`, whose axis `place` is the depth."""

    side: int
    weights: Read
    place: int
    matrix: Quantized
    length: int


def use_block_dots(program: Program, dot: str, lanes: int, may_round: bool) -> Program:
    """Activations that are not bytes by block already are made so if it `may_round`."""
    if not any(x.constant and x.dtype.bits == 8 for x in program.tensors):
        return program
    products = {x: found for x in program.tensors if isinstance(x, Stage) and (found := _product(x, may_round))}
    packs: dict[Source, tuple[_Product, Packed]] = {}
    for found in products.values():
        if (source := found.weights.source) not in packs:
            packs[source] = found, Packed(source.name, found.matrix, found.length, lanes, dot)

    def gathered(source: Source, indices: tuple[Index, ...]) -> Expr:
        """An embedding that is tied to a product reads its copy."""
        if source in packs and any(index.lookups for index in indices):
            first, packed = packs[source]
            return packed.element(indices[1 - first.place], indices[first.place])
        return Read(source, indices)

    def rule(old: Stage, stage: Stage) -> Form | None:
        if found := products.get(old):
            first, packed = packs[found.weights.source]
            is_alike = (first.place, first.length) == (found.place, found.length)
            return as_written(_by_blocks(_without_units(stage), found, packed)) if is_alike else None
        is_reader = not packs.keys().isdisjoint(stage.operands)
        return as_written(stage.with_body(Mapper({}, gathered).expr(stage.body))) if is_reader else None

    return Rewriter(program).run(rule) if products else program


def _without_units(stage: Stage) -> Stage:
    return stage.with_body(Mapper({axis: ZERO for axis in stage.axes if axis.extent is ONE}).expr(stage.body))


def _product(stage: Stage, may_round: bool) -> _Product | None:
    if stage.dtype is not DType.FLOAT32 or stage.reducer is not Reducer.SUM or len(stage.reduce_axes) != 1:
        return None
    (depth,), found = stage.reduce_axes, contraction_of(_without_units(stage))
    if not found or found.windows or not depth.extent.value or depth.extent.value % SHORTEST_BLOCK:
        return None
    for side, (w, x) in enumerate(zip(found.factors, found.factors[::-1], strict=True)):
        parts = _bytes_of(x)
        if not (parts or may_round) or not (weights := matrix_of(w, depth)) or x.vars & w.vars != {depth}:
            continue
        if integer_product(found.stage):
            return None  # its scales are the same all along the sum
        place = weights.indices.index(depth.index)
        if matrix := quantized(tensor_of(weights), place):
            periods = [period_of(value, matrix.depth) for value in (matrix.scale, matrix.offset) if value]
            length = gcd(ACTIVATIONS_A_BLOCK, *periods, period_of(parts[1], depth) if parts else 0)
            return _Product(side, weights, place, matrix, length) if length >= SHORTEST_BLOCK else None
    return None


def _bytes_of(x: Expr) -> tuple[Expr, Expr] | None:
    """The signed bytes and the scale that a factor is the product of."""
    found = affine_of(x)
    if found and found.scale and found.value.dtype is DType.INT8 and is_zero(found.zero):
        return found.value, found.scale
    return None


def _by_blocks(stage: Stage, product: _Product, packed: Packed) -> Stage:
    (depth,), length, x = stage.reduce_axes, packed.length, build.unmarked(stage.body).args[1 - product.side]
    rows = [axis for axis in stage.axes if axis in x.vars]
    block, within = Axis("block", depth.extent // length), Axis("within", as_index(length))
    first, column = block.index * length, product.weights.indices[1 - product.place]

    def stored(name: str, value: Expr, *axes: Axis, over: tuple[Axis, ...] = ()) -> Expr:
        kept = [*rows, *axes]
        return Stage(f"{stage.name}_{name}", kept, value, over, Reducer.SUM, stage.origins)[indices_of(kept)]

    if not (parts := _bytes_of(x)):
        plain = Stage(f"{stage.name}_operand", [*rows, depth], x, origins=stage.origins)
        rounded = rounded_by_blocks(Builder(), plain, gcd(ACTIVATIONS_A_BLOCK, depth.extent.hi))
        parts = _bytes_of(rounded[indices_of(plain.axes)])
    assert parts is not None
    steps, scale = Mapper({depth: first + within.index}).expr(parts[0]), Mapper({depth: first}).expr(parts[1])
    sums = stored("sums", cast(steps, DType.INT32), block, over=(within,))
    steps = stored("steps", steps, block, within)
    members = [Mapper({within: as_index(place)}).expr(steps) for place in range(length)]
    words = [build.word(*members[place : place + 4]) for place in range(0, length, 4)]
    total = stored("start", apply("mul", sums, packed.shift), block) if packed.shift else build.const(0, DType.INT32)
    for part in _dots(packed, list(zip(packed.groups(column, block.index), words, strict=True))):
        total = apply("add", total, part)
    term = apply("mul", cast(total, DType.FLOAT32), apply("mul", packed.at(packed.scale, column, first), scale))
    if packed.offset:
        scaled = stored("scaled_sums", apply("mul", cast(sums, DType.FLOAT32), scale), block)
        term = apply("add", apply("mul", packed.at(packed.offset, column, first), scaled), term)
    return Stage(stage.name, stage.axes, term, [block], Reducer.SUM, stage.origins)


def _dots(packed: Packed, words: Sequence[tuple[Expr, Expr]]) -> Iterator[Expr]:
    """With no dot product of bytes, sums are kept in int16 for as long as they must fit. A byte is then two nibbles."""
    if packed.dot != "dot_int16":
        yield from (apply(packed.dot, *pair) for pair in words)
        return
    bits = 4 if packed.bits == 8 else packed.bits
    for low in range(0, packed.bits, bits):
        digits = [
            (apply("and", apply("shr", w, low) if low else w, 15 * EACH_BYTE) if packed.bits == 8 else w, x)
            for w, x in words
        ]
        products, count = [apply("pack_products", *pair) for pair in digits], 128 >> bits
        for first in range(0, len(products), count):
            sums = functools.reduce(functools.partial(apply, "pack_sums"), products[first : first + count])
            yield apply("dot_int16", sums, 0x00010001 << low)
