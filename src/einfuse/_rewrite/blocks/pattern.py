"""Recognises matrices that are quantised by blocks, by what their stages compute: `steps * scale + offset`."""

from dataclasses import dataclass, replace

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import Axis, as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Const, Expr, IndexValue, Op, Read
from einfuse._rewrite.affine import inlined, is_fixed
from einfuse._tensor.elements import Elements
from einfuse._tensor.ir import Constant, Stage, Tensor, tensor_of

SHORTEST_BLOCK = 16
_PERIODS = (1024, 512, 256, 128, 64, 32, SHORTEST_BLOCK)
_ONE = build.const(1, DType.FLOAT32)


@dataclass(frozen=True)
class Quantized:
    """The element at `column` and `depth` is `(steps + shift) * scale + offset`. All read constants alone.

    `steps` is an integer. `scale` and `offset` are the same throughout a block along `depth`.
    """

    column: Axis
    depth: Axis
    steps: Expr
    scale: Expr = _ONE
    offset: Expr | None = None
    shift: int = 0


def matrix_of(factor: Expr, depth: Axis) -> Read | None:
    """Behind any transposes, the fixed stage that is read whole, along `depth` and one other axis."""
    found = None
    while isinstance(factor, Read) and isinstance(source := factor.source, Stage) and source.reducer is None:
        axes = [index.atom for index in factor.indices]
        extents = tuple(axis.extent for axis in axes if isinstance(axis, Axis))
        if len(set(axes)) == 2 == source.rank and depth in axes and extents == source.shape:
            found = factor
        factor = inlined(factor)
    return found if found and is_fixed(tensor_of(found)) else None


def quantized(matrix: Tensor, depth_place: int) -> Quantized | None:
    column, depth = Axis("column", matrix.shape[1 - depth_place]), Axis("depth", matrix.shape[depth_place])
    position = (column.index, depth.index)[:: 1 if depth_place else -1]
    value = Elements(lambda stage: stage.reducer is not None).at(matrix, position)
    if not all(isinstance(source, Constant) for source in value.sources) or not (found := _split(value, column, depth)):
        return None
    match found.offset:
        case Op(name="mul", args=(found.scale, Const(value=shift))) if float(shift).is_integer() and abs(shift) < 256:
            found = replace(found, offset=None, shift=int(shift))
    low, high = range_of(found.steps)
    return found if high - low < 256 and max(-low, high) < 512 else None


def _split(value: Expr, column: Axis, depth: Axis) -> Quantized | None:
    if isinstance(value, Op) and value.name == "cast" and value.dtype is DType.FLOAT32:
        return _split(value.args[0], column, depth)
    whole = Quantized(column, depth, value) if value.dtype.is_integer else None
    if not isinstance(value, Op) or value.dtype.is_half:
        return whole
    if value.name == "cast" and whole and value.args[0].dtype.is_integer and range_of(value) == range_of(value.args[0]):
        return _split(value.args[0], column, depth)
    if value.name not in ("add", "sub", "mul") or (whole and range_of(value)[1] == value.dtype.highest):
        return whole
    fine, coarse = value.args
    if value.name != "sub" and period_of(fine, depth) > 1:
        fine, coarse = coarse, fine
    if (whole and not coarse.vars) or period_of(coarse, depth) == 1 or not (inner := _split(fine, column, depth)):
        return whole
    coarse = cast(coarse, DType.FLOAT32)
    if value.name == "mul":
        offset = inner.offset and apply("mul", inner.offset, coarse)
        return replace(inner, scale=apply("mul", inner.scale, coarse), offset=offset)
    coarse = apply("neg", coarse) if value.name == "sub" else coarse
    return replace(inner, offset=apply("add", inner.offset, coarse) if inner.offset else coarse)


def period_of(value: Expr, axis: Axis) -> int:
    """The length of the longest blocks along the axis within which the value is the same; 1 if they are short."""
    if axis not in value.vars:
        return axis.extent.hi
    periods = (n for n in _PERIODS if not axis.extent.hi % n)
    for period in periods:
        block, within = Axis("block", axis.extent // period), Axis("within", as_index(period))
        if within not in Mapper({axis: block.index * period + within.index}).expr(value).vars:
            return period
    return 1


def range_of(value: Expr) -> tuple[int, int]:
    """The least and the greatest that an integer can be."""
    low, high = lowest, highest = int(value.dtype.lowest), int(value.dtype.highest)
    if isinstance(value, Const):
        return int(value.value), int(value.value)
    if isinstance(value, IndexValue):
        return value.index.lo, value.index.hi
    if not isinstance(value, Op) or not value.args[-1].dtype.is_integer:
        return low, high
    ranges = [range_of(arg) for arg in value.args if arg.dtype.is_integer]
    (a, b), (c, d) = ranges[0], ranges[-1]
    match value.name:
        case "cast" | "select":
            low, high = min(a, c), max(b, d)
        case "add":
            low, high = a + c, b + d
        case "sub":
            low, high = a - d, b - c
        case "mul" if min(a, c) >= 0:
            low, high = a * c, b * d
        case "and" if c >= 0:
            low, high = 0, d
        case "or" if min(a, c) >= 0:
            low, high = 0, (1 << max(b, d).bit_length()) - 1
        case "shl" if min(a, c) >= 0 and d < 32:
            low, high = 0, b << d
        case "shr" if min(a, c) >= 0:
            low, high = 0, b >> c
    return (low, high) if lowest <= low and high <= highest else (lowest, highest)
