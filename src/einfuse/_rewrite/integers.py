"""Turns contractions of bytes, and of dequantised bytes, into sums of the target's dot products.

    y[m, n] = sum over k of (x[m, k] - zx) * sx * (w[k, n] - zw) * sw
    ->  sum over q of dot(word(x[m, 4q], ..., x[m, 4q + 3]), words[q, n]), corrected for the zeros, times sx * sw

A word then takes the place of a float: it is broadcast, packed and tiled in the same way. Pairs of int16 hold centred
values, so they need no correction and never saturate. Sums are exact.
"""

from collections.abc import Callable, Sequence
from math import prod

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import ONE, ZERO, Axis, Index, ceil_div, minimum
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read
from einfuse._rewrite.affine import Affine, affine_of, is_fixed, is_zero
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.control import Rebuilder
from einfuse._tensor.ir import Program, Reducer, Stage, Tensor, indices_of, make_axes, tensor_of
from einfuse._tensor.patterns import estimate

_MOST_TERMS = (1 << 31) // 255**2  # whose sum cannot leave int32
_ROWS_TO_STORE_WIDE = 32  # with fewer, loading weights takes longer than widening them
_INT32 = DType.INT32


def use_dot_products(program: Program, dot: str) -> Program:
    if not any(tensor.dtype in (DType.INT8, DType.UINT8) for tensor in program.tensors):
        return program

    class Rule(Rebuilder):
        def finished(self, old: Tensor, copy: Tensor) -> Tensor:
            return (_rewritten(copy, dot) if isinstance(copy, Stage) else None) or copy

    return Rule({}).program(program)


class _Operand:
    """A read, and the `affine` form of the tensor that it reads, over `axes`."""

    def __init__(self, read: Read, axes: tuple[Axis, ...], affine: Affine) -> None:
        self.read, self.axes, self.affine = read, axes, affine

    @staticmethod
    def of(read: Expr, stage: Stage) -> "_Operand | None":
        if not isinstance(read, Read) or any(index.lookups for index in read.indices):
            return None
        axes = make_axes(tensor_of(read).shape, "x")
        if (affine := affine_of(tensor_of(read)[indices_of(axes)])) is None:
            return None
        operand = _Operand(read, axes, affine)
        parameters = [operand.at(x) for x in (affine.zero, affine.scale) if x is not None]
        return operand if all(x.vars.isdisjoint(stage.reduce_axes) for x in parameters) else None

    def at(self, value: Expr) -> Expr:
        """A value over the tensor's axes, at the stage's point."""
        return Mapper(dict(zip(self.axes, self.read.indices, strict=True))).expr(value)


def _rewritten(stage: Stage, dot: str) -> Stage | None:
    if stage.reducer is not Reducer.SUM:
        return None
    stage = stage.with_body(Mapper({axis: ZERO for axis in stage.all_axes if axis.extent is ONE}).expr(stage.body))
    found, terms = contraction_of(stage), prod(axis.extent.hi for axis in stage.reduce_axes)
    if not (found and found.columns and found.factors):
        return None
    if stage.dtype is not _INT32 and (stage.dtype is not DType.FLOAT32 or terms > _MOST_TERMS):
        return None
    x, w = (_Operand.of(arg, stage) for arg in found.factors)
    if x is None or w is None or any(axis.extent.value in (None, 0) for axis in stage.reduce_axes):
        return None
    if is_fixed(tensor_of(x.read)):
        x, w = w, x
    slides = {tap for window in found.windows if window.read is x.read for tap in window.taps}
    free = [axis for axis in stage.reduce_axes if axis not in slides and axis in x.read.vars and axis in w.read.vars]
    if not free or (axis := max(free, key=lambda axis: axis.extent.hi)).extent.hi < 2:
        return None
    total = cast(_Words(stage, axis).sum(x, w, dot), stage.dtype)
    scales = [operand.at(scale) for operand in (x, w) if (scale := operand.affine.scale)]
    if len(scales) == 2:
        scales = [_Words(stage, axis).tensor("scale", apply("mul", *scales))]
    return Stage(stage.name, stage.axes, apply("mul", total, *scales) if scales else total, origins=stage.origins)


class _Words:
    """Builds the stages for one contraction, whose terms are grouped along `axis`."""

    def __init__(self, stage: Stage, axis: Axis) -> None:
        self.stage, self.axis = stage, axis

    def tensor(self, name: str, value: Expr, over: Sequence[Axis] = (), more: Sequence[Axis] = ()) -> Expr:
        """A read of a new stage that holds the value, or its sum `over` some axes."""
        axes = [axis for axis in (*self.stage.all_axes, *more) if axis in value.vars and axis not in over]
        made = Stage(f"{self.stage.name}_{name}", axes, value, over, Reducer.SUM, self.stage.origins)
        return made[indices_of(axes)]

    def sum(self, x: _Operand, w: _Operand, dot: str) -> Expr:
        """Of `(x - zero) * (w - zero)`, in int32."""
        stage, signed = self.stage, w.affine.stored_as(DType.INT8)
        group = Axis("q", ceil_div(self.axis.extent, 2 if dot == "dot_int16" else 4))
        over = [group if axis is self.axis else axis for axis in stage.reduce_axes]
        if dot == "dot_int16":
            rows = prod(estimate(axis.extent, 1) for axis in stage.axes if axis not in w.read.vars)
            if rows < _ROWS_TO_STORE_WIDE and is_fixed(tensor_of(w.read)) and is_zero(signed.zero):
                pairs = cast(self._weights(w.at(signed.value), group, 2), DType.INT16)
                weights = apply("unpack_int8", cast(self.tensor("pairs", pairs, more=[group]), _INT32))
            else:
                weights = self.tensor("words", self._weights(w.at(w.affine.centered), group, 2), more=[group])
            return self._sum(apply(dot, self._stream(x, x.affine.centered, group, 2), weights), over)
        stream = x.affine.stored_as(DType.UINT8 if dot == "dot_uint8" else DType.INT8)
        weights = self.tensor("words", self._weights(w.at(signed.value), group, 4), more=[group])
        total = self._sum(apply(dot, self._stream(x, stream.value, group, 4), weights), over)
        x_zero, w_zero = cast(x.at(stream.zero), _INT32), cast(w.at(signed.zero), _INT32)
        if not is_zero(w_zero):
            sums = self.tensor("row_sums", cast(x.at(stream.value), _INT32), stage.reduce_axes)
            total = apply("sub", total, apply("mul", w_zero, sums))
        if not is_zero(x_zero):
            sums = self.tensor("column_sums", cast(w.at(signed.centered), _INT32), stage.reduce_axes)
            total = apply("sub", total, self.tensor("offsets", apply("mul", x_zero, sums)))
        return total

    def _sum(self, term: Expr, over: Sequence[Axis]) -> Expr:
        stage = self.stage
        return Stage(stage.name, stage.axes, term, over, Reducer.SUM, stage.origins)[indices_of(stage.axes)]

    def _members(self, group: Axis, count: int, element: Callable[[Index], Expr]) -> list[Expr]:
        return [element(group.index * count + place) for place in range(count)]

    def _weights(self, value: Expr, group: Axis, count: int) -> Expr:
        """Past the end of the axis they are 0, and so are the missing bytes of a word."""

        def element(at: Index) -> Expr:
            return build.when(build.less(at, self.axis.extent), Mapper({self.axis: at}).expr(value), 0)

        missing = 32 // value.dtype.bits - count
        return build.word(*self._members(group, count, element), *[build.const(0, value.dtype)] * missing)

    def _stream(self, x: _Operand, value: Expr, group: Axis, count: int) -> Expr:
        """The narrow elements are stored, padded to whole words if the axis is all of a subscript."""
        axes, last = list(x.axes), self.axis.extent - 1
        if self.axis.extent.hi % count and x.read.indices.count(self.axis.index) == 1:
            old = axes[place := x.read.indices.index(self.axis.index)]
            axes[place], last = Axis("padded", group.extent * count), group.extent * count - 1
            value = build.when(
                build.less(axes[place].index, old.extent), Mapper({old: axes[place].index}).expr(value), 0
            )
            if sum(self.axis in index.vars for index in x.read.indices) > 1:
                last = self.axis.extent - 1
        narrow = Stage(f"{self.stage.name}_narrow", axes, value, origins=self.stage.origins)[x.read.indices]
        return build.word(*self._members(group, count, lambda at: Mapper({self.axis: minimum(at, last)}).expr(narrow)))
