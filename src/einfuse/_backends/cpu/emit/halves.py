"""float16 conversions as integer arithmetic, for x86 without F16C: LLVM's would call a library that may be absent."""

from einfuse._backends.cpu.emit.operators import emit_cast
from einfuse._backends.cpu.emit.text import Text, Value, constant
from einfuse._base.dtypes import DType

_BIAS = (127 - 15) << 23  # between the two exponents, in a float32's bits


def cast(text: Text, value: Value, source: DType, target: DType) -> Value:
    """To or from float16, by way of float32. Lowering has already narrowed a float64."""
    single = DType.FLOAT32
    if source is DType.FLOAT16:
        value = _widen(text, value)
        return value if target is single else emit_cast(text, value, single, target)
    return _narrow(text, value if source is single else emit_cast(text, value, source, single))


def _word(number: int) -> Value:
    return constant(number, "i32")


def _widen(text: Text, half: Value) -> Value:
    bits = text.convert("zext", text.convert("bitcast", half, "i16"), "i32")
    size = text.binary("and", bits, _word(0x7FFF))
    bias = text.select(text.binary("icmp slt", size, _word(0x7C00)), _word(_BIAS), _word(2 * _BIAS))
    normal = text.binary("add", text.binary("shl", size, _word(13)), bias)
    small = text.binary("fmul", text.convert("sitofp", size, "float"), constant(2.0**-24, "float"))
    result = text.select(text.binary("icmp slt", size, _word(0x400)), text.convert("bitcast", small, "i32"), normal)
    sign = text.binary("shl", text.binary("xor", bits, size), _word(16))
    return text.convert("bitcast", text.binary("or", result, sign), "float")


def _narrow(text: Text, single: Value) -> Value:
    """Rounds to the nearest, and ties to even."""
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
    return text.convert("bitcast", text.convert("trunc", text.binary("or", result, sign), "i16"), "half")
