"""Linear quantisation: `real = (integer - zero) * scale`. Scales and zeros broadcast against the data."""

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ONE, ceil_div
from einfuse._expr.scalar import Expr
from einfuse._ops import reductions
from einfuse._ops.broadcast import cast, elementwise, elementwise_onto
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.scalars import add, div, mul, saturate, sub
from einfuse._ops.views import reshape, unsqueeze
from einfuse._tensor.ir import Reducer, Tensor


def spread(g: Builder, parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or zero for all of `x`, for each place along `axis`, or for each `block` of it, made to broadcast."""
    if parameter.size is ONE and not block:
        return reshape(g, parameter, [])
    axis = axis_of(axis, x.rank)
    if not block:
        check_rank(parameter, 1, 1)
        return unsqueeze(g, parameter, range(1, x.rank - axis))
    g.require(block, "the block size cannot be {}", block)
    blocks = replaced(x.shape, axis, ceil_div(x.shape[axis], block))
    g.equate_shapes(parameter.shape, blocks, "the quantisation parameters and the blocks")
    return g.compute("blocks", x.shape, lambda i: parameter[replaced(i, axis, i[axis] // block)])


def centered(g: Builder, x: Tensor, zero: Tensor | None) -> Tensor:
    """`x - zero` in int32."""
    wide = cast(g, x, DType.INT32)
    return wide if zero is None else elementwise_onto(g, "center", sub, wide, cast(g, zero, DType.INT32))


def dequantize(g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    steps, scale = cast(g, centered(g, x, zero), dtype.accumulator), cast(g, scale, dtype.accumulator)
    return cast(g, elementwise_onto(g, "dequantize", mul, steps, scale), dtype)


def round_to(g: Builder, steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """A real number of steps from `zero`, as the nearest integer of `dtype`."""

    def rounded(value: Expr, origin: Expr | None = None) -> Expr:
        value = build.cast(value, value.dtype.accumulator)
        if origin is not None:
            value = add(build.apply("round", value), build.cast(origin, value.dtype))
        return saturate(value, dtype)

    return elementwise_onto(g, "quantize", rounded, steps, *([] if zero is None else [zero]))


def quantize(g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The division is done in the type of `scale`."""
    return round_to(g, elementwise_onto(g, "steps", div, cast(g, x, scale.dtype), scale), zero, dtype)


def dynamic_quantize(g: Builder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8 over its own range, widened to include 0; and the scale and the zero."""

    def extreme(reducer: Reducer) -> Tensor:
        found = reshape(g, reductions.reduce(g, x, range(x.rank), reducer), [])
        return elementwise(g, "range", lambda value: build.apply(reducer.value, value, 0), found)

    def step(low: Expr, high: Expr) -> Expr:
        return build.select(build.apply("eq", low, high), 1, div(sub(high, low), 255))

    least = extreme(Reducer.MIN)
    scale = elementwise(g, "scale", step, least, extreme(Reducer.MAX))
    zero = elementwise(g, "zero", lambda low, s: saturate(div(sub(0, low), s), DType.UINT8), least, scale)
    return quantize(g, x, scale, zero, DType.UINT8), scale, zero
