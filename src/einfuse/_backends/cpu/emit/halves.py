"""Conversions between float32 and the 16-bit floats, which are held as their bits."""

from einfuse._backends.cpu.emit.text import Text, Value, constant
from einfuse._base.dtypes import DType
from einfuse._target.cpu import Target

_BIAS = (127 - 15) << 23  # between the two exponents, in a float32's bits


def widen(text: Text, target: Target, bits: Value, dtype: DType) -> Value:
    if dtype is DType.BFLOAT16:
        return text.convert("bitcast", text.binary("shl", text.convert("zext", bits, "i32"), _word(16)), "float")
    if _converts_float16(target):
        return text.convert("fpext", text.convert("bitcast", bits, "half"), "float")
    return _from_float16(text, bits)


def narrow(text: Text, target: Target, single: Value, dtype: DType) -> Value:
    """Rounds to the nearest, and ties to even."""
    if dtype is DType.BFLOAT16:
        return _to_bfloat16(text, single)
    if _converts_float16(target):
        return text.convert("bitcast", text.convert("fptrunc", single, "half"), "i16")
    return _to_float16(text, single)


def _converts_float16(target: Target) -> bool:
    """Without an instruction, LLVM would call a library that may be absent."""
    return not target.is_x86 or "f16c" in target.features


def _to_bfloat16(text: Text, single: Value) -> Value:
    """A NaN is made quiet, or it could lose every bit that marks it."""
    bits = text.convert("bitcast", single, "i32")
    odd = text.binary("and", text.binary("lshr", bits, _word(16)), _word(1))
    rounded = text.binary("add", text.binary("add", bits, odd), _word(0x7FFF))
    chosen = text.select(text.binary("fcmp uno", single, single), text.binary("or", bits, _word(1 << 22)), rounded)
    return text.convert("trunc", text.binary("lshr", chosen, _word(16)), "i16")


def _word(number: int) -> Value:
    return constant(number, "i32")


def _from_float16(text: Text, half: Value) -> Value:
    bits = text.convert("zext", half, "i32")
    size = text.binary("and", bits, _word(0x7FFF))
    bias = text.select(text.binary("icmp slt", size, _word(0x7C00)), _word(_BIAS), _word(2 * _BIAS))
    normal = text.binary("add", text.binary("shl", size, _word(13)), bias)
    small = text.binary("fmul", text.convert("sitofp", size, "float"), constant(2.0**-24, "float"))
    result = text.select(text.binary("icmp slt", size, _word(0x400)), text.convert("bitcast", small, "i32"), normal)
    sign = text.binary("shl", text.binary("xor", bits, size), _word(16))
    return text.convert("bitcast", text.binary("or", result, sign), "float")


def _to_float16(text: Text, single: Value) -> Value:
    bits = text.convert("bitcast", single, "i32")
    size = text.binary("and", bits, _word(0x7FFFFFFF))
    odd = text.binary("and", text.binary("lshr", size, _word(13)), _word(1))
    rounded = text.binary("lshr", text.binary("add", text.binary("add", size, odd), _word(0xFFF - _BIAS)), _word(13))
    normal = text.intrinsic("umin", rounded, _word(0x7C00))
    # Beside 0.5, a float32's last place is the unit of subnormal halves.
    shifted = text.binary("fadd", text.convert("bitcast", size, "float"), constant(0.5, "float"))
    small = text.binary("sub", text.convert("bitcast", shifted, "i32"), _word(126 << 23))
    result = text.select(text.binary("icmp slt", size, _word(_BIAS + (1 << 23))), small, normal)
    result = text.select(text.binary("icmp sgt", size, _word(0x7F800000)), _word(0x7E00), result)
    sign = text.binary("lshr", text.binary("xor", bits, size), _word(16))
    return text.convert("trunc", text.binary("or", result, sign), "i16")
