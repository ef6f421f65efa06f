"""Turns contractions of dequantised bytes into exact sums of integers, which the scales multiply once.

sum((x[m, k] - zx) * sx * (w[k, n] - zw) * sw)   ->   sum((x[m, k] - zx) * (w[k, n] - zw)) * (sx * sw)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import ONE, ZERO, Axis, Index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, reads_in
from einfuse._rewrite.affine import Affine, affine_of, is_fixed
from einfuse._rewrite.operands import over_windows
from einfuse._rewrite.rewriter import Form, Rewriter, as_written
from einfuse._tensor.contraction import contraction_of, unwidened
from einfuse._tensor.ir import Program, Reducer, Stage, indices_of, make_axes, tensor_of
from einfuse._tensor.patterns import axes_in, has_conditions

_MOST_TERMS = (1 << 31) // 255**2  # whose sum cannot leave int32


@dataclass(frozen=True)
class Operand:
    """A factor of narrow integers: the `affine` form of a tensor over `axes`, which is read at `position`."""

    axes: tuple[Axis, ...]
    position: tuple[Index, ...]
    affine: Affine

    def at(self, value: Expr) -> Expr:
        """A value over the tensor's axes, at the contraction's point."""
        return Mapper(dict(zip(self.axes, self.position, strict=True))).expr(value)

    @property
    def is_fixed(self) -> bool:
        return all(is_fixed(tensor_of(read)) for read in reads_in(self.affine.centered))


@dataclass(frozen=True)
class IntegerProduct:
    """If either operand is fixed, `weights` is. `depth` is the longest axis of terms that can be taken in groups."""

    stream: Operand
    weights: Operand
    depth: Axis


def integer_product(stage: Stage) -> IntegerProduct | None:
    """The stage as a product of bytes less their zeros, perhaps scaled, or of int16."""
    found, terms = contraction_of(stage), prod(axis.extent.hi for axis in stage.reduce_axes)
    if not (found and found.columns and found.factors) or not all(axis.extent.value for axis in stage.reduce_axes):
        return None
    if stage.dtype is not DType.INT32 and (stage.dtype is not DType.FLOAT32 or terms > _MOST_TERMS):
        return None
    x, w = (_operand(factor, stage) for factor in found.factors)
    shared = [axis for axis in found.channels if all(axis in factor.vars for factor in found.factors)]
    depth = max(shared, key=lambda axis: axis.extent.hi, default=None)
    if x is None or w is None or depth is None or depth.extent.hi < 2:
        return None
    return IntegerProduct(*((w, x) if x.is_fixed else (x, w)), depth)


def _operand(factor: Expr, stage: Stage) -> Operand | None:
    if any(index.lookups for read in reads_in(factor) for index in read.indices):
        return None
    value, position = over_own_axes(factor, stage)
    narrow = unwidened(value)
    affine = Affine(narrow, build.const(0, DType.INT16)) if narrow.dtype is DType.INT16 else None
    if (affine := affine_of(value) or affine) is None:
        return None
    operand = Operand(tuple(position), tuple(position.values()), affine)
    parameters = [operand.at(x) for x in (affine.zero, affine.scale) if x is not None]
    return operand if all(x.vars.isdisjoint(stage.reduce_axes) for x in parameters) else None


def over_own_axes(factor: Expr, stage: Stage) -> tuple[Expr, dict[Axis, Index]]:
    """Over those of the tensor that it reads, where it can be, so that all the readers of one tensor share a copy."""
    moving = [read for read in reads_in(factor) if not read.vars.isdisjoint(stage.reduce_axes)]
    if len(moving) == 1 and not has_conditions(factor):
        source, position = tensor_of(moving[0]), moving[0].indices
        axes = make_axes(source.shape, "x")
        pairs = zip(axes, position, strict=True)
        plain = {x.atom: axis.index for axis, x in pairs if isinstance(x.atom, Axis) and x.atom.extent is axis.extent}
        value = Mapper(plain, known={moving[0]: source[indices_of(axes)]}).expr(factor)
        if axes_in(value) <= set(axes):
            return value, dict(zip(axes, position, strict=True))
    return over_windows(factor, stage)


def sum_as_integers(program: Program) -> Program:
    """Leaves each factor a stored byte less a stored zero."""

    def rule(_: Stage, stage: Stage) -> Form | None:
        if stage.reducer is not Reducer.SUM:
            return None
        stage = stage.with_body(Mapper({axis: ZERO for axis in stage.all_axes if axis.extent is ONE}).expr(stage.body))
        found = integer_product(stage)
        operands = (found.stream, found.weights) if found else ()
        return as_written(_unscaled(stage, operands)) if {x.affine.value.dtype.bits for x in operands} == {8} else None

    has_bytes = any(tensor.dtype in (DType.INT8, DType.UINT8) for tensor in program.tensors)
    return Rewriter(program).run(rule) if has_bytes else program


def _unscaled(stage: Stage, operands: Sequence[Operand]) -> Stage:
    def stored(name: str, value: Expr, axes: Sequence[Axis]) -> Expr:
        kept = [axis for axis in axes if axis in value.vars]
        return (
            Stage(f"{stage.name}_{name}", kept, value, origins=stage.origins)[indices_of(kept)] if value.args else value
        )

    def centered(x: Operand) -> Expr:
        value, zero = (
            x.at(stored(name, part, x.axes)) for name, part in (("bytes", x.affine.value), ("zero", x.affine.zero))
        )
        return apply("sub", cast(value, DType.INT32), cast(zero, DType.INT32))

    total = stage.with_body(apply("mul", *map(centered, operands)))
    scales = [x.at(x.affine.scale) for x in operands if x.affine.scale]
    if len(scales) == 2:
        scales = [stored("scale", apply("mul", *scales), stage.axes)]
    value = cast(Read(total, indices_of(stage.axes)), stage.dtype)
    return Stage(stage.name, stage.axes, apply("mul", value, *scales) if scales else value, origins=stage.origins)
