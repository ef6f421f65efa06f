"""Dot products of narrow integers, as the target's instruction where it has one of that width."""

from einfuse._backends.cpu.emit.text import Text, Value, constant, type_name
from einfuse._target.cpu import Target

DOTS = {"dot_int16": (16, "ashr"), "dot_int8": (8, "ashr"), "dot_uint8": (8, "lshr")}
_PAIRS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PAIR_FEATURES = {4: "sse3", 8: "avx2", 16: "avx512bw"}


def _as(text: Text, value: Value, element: str, width: int) -> Value:
    return text.pure(f"bitcast {value} to {type_name(element, width)}", element, width, value)


def dot(text: Text, target: Target, name: str, a: Value, b: Value, total: Value | None = None) -> Value:
    """`total` plus the products. None saturates: the operands of pairs come from 8 bits."""
    (bits, first_shift), (a, b, start) = DOTS[name], text.alike(a, b, total or constant(0, "i32"))
    width = a.width
    feature = _PAIR_FEATURES.get(width) if name == "dot_int16" else target.dot_feature
    if name == target.dot and feature in target.features and 4 <= width <= target.lanes:
        narrow = [_as(text, x, f"i{bits}", width * 32 // bits) for x in (a, b)]
        if name != "dot_int16":
            callee = f"llvm.x86.avx512.vpdpbusd.{32 * width}" if target.is_x86 else "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return text.pure(text.call(a.type, callee, start, *narrow), "i32", width, start, *narrow)
        products = [text.pure(text.call(a.type, _PAIRS[width], *narrow), "i32", width, *narrow)]
    else:
        products = [
            text.binary("mul", _field(text, a, low, bits, first_shift), _field(text, b, low, bits, "ashr"))
            for low in range(0, 32, bits)
        ]
    result, *rest = [start] * (total is not None) + products
    for product in rest:
        result = text.binary("add", result, product)
    return result


def _field(text: Text, word: Value, low: int, bits: int, shift: str) -> Value:
    return text.binary(shift, text.binary("shl", word, constant(32 - bits - low, "i32")), constant(32 - bits, "i32"))


def unpack(text: Text, word: Value) -> Value:
    narrow = _as(text, text.convert("trunc", word, "i16"), "i8", 2 * word.width)
    return _as(text, text.convert("sext", narrow, "i16"), "i32", word.width)
