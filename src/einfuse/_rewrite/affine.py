"""Recognises values that are bytes in disguise: `(value - zero) * scale`, perhaps through views and zero padding."""

from dataclasses import dataclass, replace

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import is_within
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Const, Expr, Op, Read, When, reads_in
from einfuse._tensor.control import sizes_used
from einfuse._tensor.elements import read_tensor
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Stage, Tensor, ancestors, tensor_of
from einfuse._tensor.patterns import axes_in

_MOST_STAGES = 16
_EXACT = (DType.INT16, DType.INT32, DType.FLOAT32)  # types that hold any difference of two bytes


@dataclass(frozen=True)
class Affine:
    """`value` and `zero` are of one narrow integer type. A `scale` is float32."""

    value: Expr
    zero: Expr
    scale: Expr | None = None

    def stored_as(self, dtype: DType) -> "Affine":
        """Flipping the top bit moves both by 128."""
        if self.value.dtype is dtype:
            return self
        value, zero = (build.apply("xor", build.cast(x, DType.UINT8), 128) for x in (self.value, self.zero))
        return replace(self, value=build.cast(value, dtype), zero=build.cast(zero, dtype))

    @property
    def centered(self) -> Expr:
        return build.apply("sub", *(build.cast(x, DType.INT16) for x in (self.value, self.zero)))


def inlined(read: Read) -> Expr:
    """The element that a read of an element-wise stage gives."""
    stage = read.source
    assert isinstance(stage, Stage)
    return Mapper(dict(zip(stage.axes, read.indices, strict=True)), read_tensor).expr(stage.body)


def affine_of(value: Expr, depth: int = _MOST_STAGES) -> Affine | None:
    if value.dtype.bits == 8 and value.dtype.is_integer:
        return Affine(value, build.const(0, value.dtype))
    if value.dtype not in _EXACT or not depth:
        return None
    match value:
        case Read(source=Stage(reducer=None)):
            return affine_of(inlined(value), depth - 1)
        case Op(name="cast", args=(inner,)) if not inner.dtype.is_float:
            return affine_of(inner, depth)
        case When(args=(condition, inside, Const(value=0))) if not condition.sources:
            found = affine_of(inside, depth)
            if found and all(map(_is_in_range, filter(None, (found.zero, found.scale)))):
                return replace(found, value=build.when(condition, found.value, found.zero))
        case Op(name="mul", args=(steps, scale), dtype=DType.FLOAT32):
            if (found := affine_of(steps, depth)) and found.scale is None:
                return replace(found, scale=scale)
        case Op(name="sub", args=(steps, origin)) if value.dtype.is_integer:
            found = affine_of(steps, depth)
            if found and is_zero(found.zero) and (zero := _as_byte(origin, found.value.dtype, depth)):
                return replace(found, zero=zero)
    return None


def _as_byte(value: Expr, dtype: DType, depth: int) -> Expr | None:
    match value:
        case _ if value.dtype is dtype:
            return value
        case Const() if dtype.lowest <= value.value <= dtype.highest:
            return build.cast(value, dtype)
        case Read(source=Stage(reducer=None), dtype=DType.INT16 | DType.INT32) if depth:
            return _as_byte(inlined(value), dtype, depth - 1)
        case Op(name="cast", args=(inner,), dtype=DType.INT16 | DType.INT32):
            return _as_byte(inner, dtype, depth)
    return None


def _is_in_range(value: Expr) -> bool:
    pairs = (pair for read in reads_in(value) for pair in zip(read.indices, tensor_of(read).shape, strict=True))
    return all(not index.lookups and is_within(index, extent) for index, extent in pairs)


def is_fixed(tensor: Tensor) -> bool:
    """Whether it comes from constants alone, by a few stages."""
    pending, seen = [tensor], 0
    while pending and seen <= 4 * _MOST_STAGES:
        if not isinstance(tensor := pending.pop(), Constant | Stage) or sizes_used(tensor):
            return False
        pending, seen = [*pending, *tensor.operands], seen + 1
    return not pending


def is_zero(value: Expr) -> bool:
    """Whether it is known to be 0 everywhere."""
    if isinstance(value, Const):
        return not value.value
    stage = Stage("zero", sorted(axes_in(value), key=lambda axis: axis.name), value)
    if not is_fixed(stage):
        return False
    arrays: dict[Tensor, Array] = {}
    for tensor in ancestors([stage]):
        arrays[tensor] = evaluate(tensor, arrays, {})
    return not arrays[stage].any()
