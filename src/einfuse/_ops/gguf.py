"""GGUF's block formats, decoded from their bytes. A format gives element `j` of a block in float32."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, bitcast, cast, select
from einfuse._expr.index import Index, IndexLike, as_index, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder
from einfuse._ops.scalars import add, mul, number, sub
from einfuse._ops.views import reshape
from einfuse._tensor.ir import Constant, Tensor

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALF_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_HALF_E4M3 = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 11) for code in range(128)] * 2
_HALF_E4M3[127] = 0


class _Block:
    def __init__(self, blocks: Tensor, place: Index) -> None:
        self._blocks, self._place = blocks, place

    def byte(self, at: IndexLike) -> Expr:
        return cast(self._blocks[self._place, at], DType.INT32)

    def signed(self, at: IndexLike) -> Expr:
        return cast(bitcast(self._blocks[self._place, at], DType.INT8), DType.INT32)

    def real(self, at: int, dtype: DType = DType.FLOAT16) -> Expr:
        word = functools.reduce(add, [apply("shl", self.byte(at + n), 8 * n) for n in range(dtype.bytes)])
        return cast(bitcast(cast(word, DType(f"int{dtype.bits}")), dtype), DType.FLOAT32)

    def field(self, at: int, bits: int, run: int, j: Index) -> Expr:
        """A `run` of bytes holds that many elements in its lowest bits, as many in the next, and so on."""
        planes = 8 // bits
        shift = number(j // run % planes * bits, DType.INT32)
        return apply("and", apply("shr", self.byte(at + j // (run * planes) * run + j % run), shift), (1 << bits) - 1)


def _times(scale: Expr, steps: Expr) -> Expr:
    return mul(scale, cast(steps, DType.FLOAT32))


def _joined(low: Expr, high: Expr, low_bits: int) -> Expr:
    return apply("or", low, apply("shl", high, low_bits))


def _entry(table: Sequence[float], place: Expr) -> Expr:
    entries = Constant("table", np.array(table, np.int8 if isinstance(table[0], int) else np.float32))
    return cast(entries[build.lookup(place, as_index(len(table)))], DType.FLOAT32)


def _five_bits(b: _Block, at: int, j: Index) -> Expr:
    return _joined(b.field(at + 4, 4, 16, j), b.field(at, 1, 1, j), 4)


def _q2_k(b: _Block, j: Index) -> Expr:
    scale, least = apply("and", b.byte(j // 16), 15), apply("shr", b.byte(j // 16), 4)
    return sub(_times(_times(b.real(80), scale), b.field(16, 2, 32, j)), _times(b.real(82), least))


def _q3_k(b: _Block, j: Index) -> Expr:
    scale = sub(_joined(b.field(96, 4, 8, j // 16), b.field(104, 2, 4, j // 16), 4), 32)
    return _times(_times(b.real(108), scale), sub(_joined(b.field(32, 2, 32, j), b.field(0, 1, 32, j), 2), 4))


def _with_six_bit_scales(b: _Block, j: Index, steps: Expr) -> Expr:
    def scale(which: int) -> Expr:
        first = b.byte(4 + 4 * which + j // 32 % 4)
        later = _joined(b.field(12, 4, 4, 4 * which + j // 32 % 4), apply("shr", first, 6), 4)
        return _times(b.real(2 * which), select(build.less(j // 32, 4), apply("and", first, 63), later))

    return sub(_times(scale(0), steps), scale(1))


def _q6_k(b: _Block, j: Index) -> Expr:
    steps = sub(_joined(b.field(0, 4, 64, j), b.field(128, 2, 32, j), 4), 32)
    return _times(_times(b.real(208), b.signed(192 + j // 16)), steps)


def _iq4_xs(b: _Block, j: Index) -> Expr:
    scale = sub(_joined(b.field(4, 4, 1, j // 32), b.field(2, 2, 1, j // 32), 4), 32)
    return mul(_times(b.real(0), scale), _entry(_NONLINEAR, b.field(8, 4, 16, j)))


def _tq1_0(b: _Block, j: Index) -> Expr:
    """A byte is a fraction of 256, whose ternary digits are the elements."""

    def digit(at: int, run: int, k: Index) -> Expr:
        power = cast(_entry([1, 3, 9, 27, 81], build.index_value(minimum(k // run, 4))), DType.INT32)
        return apply("shr", mul(apply("and", mul(b.byte(at + k % run), power), 255), 3), 8)

    later = select(build.less(j, 240), digit(32, 16, j % 160), digit(48, 4, j % 240))
    return _times(b.real(52), sub(select(build.less(j, 160), digit(0, 32, j), later), 1))


# The elements and the bytes of a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[_Block, Index], Expr]]] = {
    "q1_0": (128, 18, lambda b, j: _times(b.real(0), sub(mul(b.field(2, 1, 1, j), 2), 1))),
    "q2_0": (64, 18, lambda b, j: _times(b.real(0), sub(b.field(2, 2, 1, j), 1))),
    "q4_0": (32, 18, lambda b, j: _times(b.real(0), sub(b.field(2, 4, 16, j), 8))),
    "q4_1": (32, 20, lambda b, j: add(_times(b.real(0), b.field(4, 4, 16, j)), b.real(2))),
    "q5_0": (32, 22, lambda b, j: _times(b.real(0), sub(_five_bits(b, 2, j), 16))),
    "q5_1": (32, 24, lambda b, j: add(_times(b.real(0), _five_bits(b, 4, j)), b.real(2))),
    "q8_0": (32, 34, lambda b, j: _times(b.real(0), b.signed(2 + j))),
    "q8_1": (32, 36, lambda b, j: _times(b.real(0), b.signed(4 + j))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b, j: _with_six_bit_scales(b, j, b.field(16, 4, 32, j))),
    "q5_k": (
        256,
        176,
        lambda b, j: _with_six_bit_scales(b, j, _joined(b.field(48, 4, 32, j), b.field(16, 1, 32, j), 4)),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b, j: _times(b.real(0, DType.FLOAT32), b.signed(4 + j))),
    "iq4_nl": (32, 18, lambda b, j: mul(b.real(0), _entry(_NONLINEAR, b.field(2, 4, 16, j)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b, j: _times(b.real(64), sub(b.field(0, 2, 32, j), 1))),
    "mxfp4": (32, 17, lambda b, j: mul(_entry(_HALF_E8M0, b.byte(0)), _entry(_TWICE_FP4, b.field(1, 4, 16, j)))),
    "nvfp4": (64, 36, lambda b, j: mul(_entry(_HALF_E4M3, b.byte(j // 16)), _entry(_TWICE_FP4, b.field(4, 4, 8, j)))),
}


def dequantize_packed(g: Builder, packed: Tensor, form: str, shape: Sequence[Index]) -> Tensor:
    """The blocks, one after another, fill `shape` in row-major order."""
    elements, size, decode = FORMATS[form]
    g.require(-(shape[-1] % elements), "a row of {} is not a whole number of blocks of {}", shape[-1], elements)
    count = product(shape) // elements
    g.equate(packed.size, count * size, "there are {} bytes, but the shape needs {}")
    blocks = reshape(g, packed, [count, size])
    return reshape(g, g.compute("dequantize", [count, elements], lambda i: decode(_Block(blocks, i[0]), i[1])), shape)
