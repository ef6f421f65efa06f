"""The scalar operators, and what each means: the NumPy function here is its definition.

Integers wrap. Integer `div` truncates, `rem` takes the dividend's sign and `mod` the divisor's; all three give 0 for
a divisor of 0. A shift by the type's width or more shifts every bit out. `max` and `min` pass NaN on, while `max_any`
may return either operand if one is NaN. `round` takes ties to even. `and`, `or`, `xor` and `not` are bitwise, hence
logical on bool. A cast from float to integer truncates, and gives an unspecified integer when out of range.
`decay` is `exp` of a float32 that is not positive, but may give 0 for a result under 2e-38, as a term of a sum may be.

The `dot` operators take int32 words of narrow numbers, the first in the lowest bits, and add up their products. In
`dot_uint8` only the first operand's are unsigned. `unpack_int8` turns the two lowest bytes into a word of int16.
`pack_products` multiplies as `dot_uint8` does, but gives a word of the two pairs' sums as int16, which saturate.
`pack_sums` adds two words of int16.
`dot_bfloat16` gives a float32, and `round_bfloat16` is a cast for its operands: both may take a subnormal as zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array, DType


@dataclass(frozen=True)
class Operator:
    """`kinds` holds the NumPy kinds that it accepts; `cost` is roughly its vector instructions."""

    arity: int
    kinds: str
    cost: int
    compute: Callable[..., Any]
    result: DType | None = None  # if it differs from the operands' type


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a.astype(np.float64) * b + c, a.dtype)


def _fields(word: Array, bits: int, is_signed: bool = True) -> list[Array]:
    raised = [word << (32 - bits - first) for first in range(0, 32, bits)]
    return [x >> (32 - bits) & (-1 if is_signed else (1 << bits) - 1) for x in raised]


def _dot(bits: int, is_signed: bool) -> Callable[[Array, Array], Any]:
    return lambda a, b: sum(map(np.multiply, _fields(a, bits, is_signed), _fields(b, bits)))


def _pack_products(a: Array, b: Array) -> Array:
    products = list(map(np.multiply, _fields(a, 8, is_signed=False), _fields(b, 8)))
    return joined(*(np.clip(products[n] + products[n + 1], -(1 << 15), (1 << 15) - 1) for n in (0, 2)))


def _dot_bfloat16(a: Array, b: Array) -> Any:
    first, second = ([np.asarray(bits).view(np.float32) for bits in (x << 16, x & -65536)] for x in (a, b))
    return first[0] * second[0] + first[1] * second[1]


def joined(*parts: Array) -> Array:
    """Two or four narrow numbers as one word."""
    narrow = f"<i{4 // len(parts)}"
    fields = np.broadcast_arrays(*(x.view(narrow) if x.itemsize * len(parts) == 4 else x.astype(narrow) for x in parts))
    return np.ascontiguousarray(np.stack(fields, axis=-1)).view("<i4")[..., 0]


_NUMBERS, _ALL, _BITS = "iuf", "biuf", "biu"
_ELEMENTARY = {
    "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh, "expm1": np.expm1,
}  # fmt: skip

OPERATORS: dict[str, Operator] = {
    "add": Operator(2, _NUMBERS, 1, np.add),
    "sub": Operator(2, _NUMBERS, 1, np.subtract),
    "mul": Operator(2, _NUMBERS, 1, np.multiply),
    "div": Operator(2, _NUMBERS, 12, _divide),
    "rem": Operator(2, _NUMBERS, 60, np.fmod),
    "mod": Operator(2, _NUMBERS, 60, np.mod),
    "neg": Operator(1, _NUMBERS, 1, np.negative),
    "abs": Operator(1, _NUMBERS, 1, np.abs),
    "max": Operator(2, _ALL, 1, np.maximum),
    "min": Operator(2, _ALL, 1, np.minimum),
    "max_any": Operator(2, _ALL, 1, np.maximum),
    "fma": Operator(3, "f", 1, _fused_multiply_add),
    "lt": Operator(2, _ALL, 1, np.less, DType.BOOL),
    "le": Operator(2, _ALL, 1, np.less_equal, DType.BOOL),
    "eq": Operator(2, _ALL, 1, np.equal, DType.BOOL),
    "ne": Operator(2, _ALL, 1, np.not_equal, DType.BOOL),
    "and": Operator(2, _BITS, 1, np.bitwise_and),
    "or": Operator(2, _BITS, 1, np.bitwise_or),
    "xor": Operator(2, _BITS, 1, np.bitwise_xor),
    "not": Operator(1, _BITS, 1, np.invert),
    "shl": Operator(2, "iu", 1, np.left_shift),
    "shr": Operator(2, "iu", 1, np.right_shift),
    "dot_int16": Operator(2, "i", 1, _dot(16, True)),
    "dot_int8": Operator(2, "i", 1, _dot(8, True)),
    "dot_uint8": Operator(2, "i", 1, _dot(8, False)),
    "dot_bfloat16": Operator(2, "i", 1, _dot_bfloat16, DType.FLOAT32),
    "round_bfloat16": Operator(1, "f", 1, np.asarray, DType.BFLOAT16),
    "unpack_int8": Operator(1, "i", 0, lambda word: joined(*_fields(word, 8)[:2])),
    "pack_products": Operator(2, "i", 1, _pack_products),
    "pack_sums": Operator(2, "i", 1, lambda a, b: joined(*map(np.add, _fields(a, 16), _fields(b, 16)))),
    "floor": Operator(1, "f", 1, np.floor),
    "ceil": Operator(1, "f", 1, np.ceil),
    "round": Operator(1, "f", 1, np.rint),
    "trunc": Operator(1, "f", 1, np.trunc),
    "sqrt": Operator(1, "f", 16, np.sqrt),
    "exp": Operator(1, "f", 16, np.exp),
    "decay": Operator(1, "f", 12, np.exp),
    "log": Operator(1, "f", 24, np.log),
    "log1p": Operator(1, "f", 40, np.log1p),
    "tanh": Operator(1, "f", 24, np.tanh),
    "erf": Operator(1, "f", 24, _erf),
    "sin": Operator(1, "f", 30, np.sin),
    "cos": Operator(1, "f", 30, np.cos),
    "pow": Operator(2, "f", 100, np.float_power),
    **{name: Operator(1, "f", 40, function) for name, function in _ELEMENTARY.items()},
}
