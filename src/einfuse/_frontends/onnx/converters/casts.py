"""Casts, to and from the types of 8 bits and fewer too."""

import math

import onnx

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.files import CODED, NARROW_RANGES, dtype_of
from einfuse._frontends.onnx.kinds import STRING, Coded, element_type
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import minifloats
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import Builder
from einfuse._ops.scalars import add, sub
from einfuse._tensor.ir import Tensor

_THRESHOLDS = {None: math.nextafter(1, 2), "up": math.nextafter(1, 2), "nearest": 1.5, "down": 2.0}


def decoded(x: Tensor, held: Expr) -> Expr:
    """The number that an element of `x` stands for."""
    if not isinstance(x, Coded) or x.code in NARROW_RANGES:
        return held
    return minifloats.decode(held, onnx.helper.tensor_dtype_to_np_dtype(x.code))


def numbers(g: Builder, x: Tensor) -> Tensor:
    if not isinstance(x, Coded):
        return x
    return x.held if x.code in NARROW_RANGES else elementwise(g, "decode", lambda code: decoded(x, code), x.held)


def converted(g: Builder, node: Node, x: Tensor, code: int) -> Tensor:
    """Narrow integers wrap. The node says how floats saturate and round."""
    if element_type(x) == code:
        return x
    if STRING in (code, element_type(x)):
        raise UnsupportedError("numbers cannot be cast to text, nor text to numbers")
    if code not in CODED:
        return cast(g, numbers(g, x), dtype_of(code))

    def encoded(value: Expr) -> Expr:
        if code in NARROW_RANGES:
            low, high = NARROW_RANGES[code]
            wrapped = add(build.apply("and", sub(build.cast(value, DType.INT32), low), high - low), low)
            return build.cast(wrapped, CODED[code])
        if code == onnx.TensorProto.FLOAT8E8M0:
            return minifloats.encode_power(value, node.choice("round_mode", _THRESHOLDS), node["saturate"] != 0)
        return minifloats.encode(value, onnx.helper.tensor_dtype_to_np_dtype(code), node["saturate"] != 0)

    return Coded(elementwise(g, "encode", encoded, numbers(g, x)), code)


@converts("Cast", "CastLike", reads_codes=True)
def _cast(g: Builder, node: Node) -> Tensor:
    return converted(g, node, node.x, node["to"] if node.operator == "Cast" else element_type(node.input(1)))


@converts("BitCast")
def _bit_cast(g: Builder, node: Node) -> Tensor:
    source, dtype = node.x.dtype, dtype_of(node["to"])
    if dtype.bits != source.bits:
        raise ProgramError(f"{source} and {dtype} differ in width")
    convert = build.cast if DType.BOOL in (source, dtype) else build.bitcast
    return elementwise(g, "bitcast", lambda value: convert(value, dtype), node.x)
