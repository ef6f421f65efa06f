"""Random tensors. An element is a hash of its place under a key that is new in each run, so threads share no state."""

import math
from collections.abc import Callable, Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._ops import broadcast
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.normalization import softmax
from einfuse._ops.scalars import add, mul, sub
from einfuse._ops.scans import cumulative
from einfuse._ops.views import flat_index
from einfuse._tensor.control import Key
from einfuse._tensor.ir import Reducer, Shape, Tensor

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 20


def _words(value: Expr) -> list[Expr]:
    return [cast(value, DType.UINT32), cast(apply("shr", value, 32), DType.UINT32)]


def threefry(key: Expr, counter: Expr) -> tuple[Expr, Expr]:
    """Two uint32 from two uint64, by Threefry-2x32 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    keys = _words(key)
    keys.append(apply("xor", apply("xor", *keys), _PARITY))
    a, b = map(add, _words(counter), keys)
    for number in range(_ROUNDS):
        a, turn = add(a, b), _ROTATIONS[number % 8]
        b = apply("xor", a, apply("or", apply("shl", b, turn), apply("shr", b, 32 - turn)))
        if number % 4 == 3:
            done = number // 4 + 1
            a, b = add(a, keys[done % 3]), add(b, add(keys[(done + 1) % 3], done))
    return a, b


def _drawn(g: Builder, shape: Sequence[Index], seed: int | None, value: Callable[[Expr, Expr], Expr]) -> Tensor:
    for extent in shape:
        g.require(extent, "a tensor cannot have an extent of {}", extent)
    key, shape = Key(seed), g.resolve(shape)

    def body(i: Shape) -> Expr:
        return value(*threefry(key[()], cast(build.index_value(flat_index(i, shape)), DType.UINT64)))

    return g.compute("random", shape, body)


def _fraction(word: Expr, bits: int, dtype: DType) -> Expr:
    """One of `2**bits` evenly spaced numbers in [0, 1)."""
    return mul(cast(cast(apply("shr", word, 32 - bits), DType.INT32), dtype), 2.0**-bits)


def _unit(a: Expr, b: Expr, dtype: DType) -> Expr:
    """In [0, 1), with as many bits as `dtype` holds, so that rounding cannot make it 1."""
    if dtype is DType.FLOAT64:
        return add(_fraction(a, 27, dtype), mul(_fraction(b, 26, dtype), 2.0**-27))
    return _fraction(a, dtype.precision, DType.FLOAT32)


def uniform(g: Builder, shape: Sequence[Index], dtype: DType, low: float, high: float, seed: int | None) -> Tensor:
    return _drawn(g, shape, seed, lambda a, b: cast(add(mul(_unit(a, b, dtype), high - low), low), dtype))


def normal(g: Builder, shape: Sequence[Index], dtype: DType, mean: float, scale: float, seed: int | None) -> Tensor:
    """By the Box-Muller transform."""
    wide = dtype.accumulator

    def value(a: Expr, b: Expr) -> Expr:
        radius = apply("sqrt", mul(apply("log", add(_fraction(a, 31, wide), 2.0**-32)), -2))
        angle = mul(sub(_fraction(b, 31, wide), 0.5), 2 * math.pi)
        return cast(add(mul(mul(radius, apply("cos", angle)), scale), mean), dtype)

    return _drawn(g, shape, seed, value)


def bernoulli(g: Builder, chances: Tensor, dtype: DType, seed: int | None) -> Tensor:
    chances = broadcast.widen(g, chances)
    units = uniform(g, chances.shape, chances.dtype, 0, 1, seed)
    return broadcast.cast(g, broadcast.apply(g, "lt", units, chances), dtype)


def multinomial(g: Builder, logits: Tensor, count: Index, dtype: DType, seed: int | None) -> Tensor:
    """`count` classes for each row: the number of running totals of its probabilities that a uniform draw reaches."""
    check_rank(logits, 2, 2)
    rows, classes = logits.shape
    g.require(classes - 1, "cannot draw from {} classes", classes)
    chances = broadcast.cast(g, softmax(g, broadcast.widen(g, logits), [1]), DType.FLOAT64)
    totals = cumulative(g, chances, 1, Reducer.SUM, exclusive=False, reverse=False)
    units = uniform(g, [rows, count], DType.FLOAT64, 0, 1, seed)

    def reached(i: Shape, k: Shape) -> Expr:
        return cast(apply("le", totals[i[0], k[0]], mul(units[i], totals[i[0], classes - 1])), dtype)

    return g.reduce("multinomial", units.shape, [classes - 1], Reducer.SUM, reached)
