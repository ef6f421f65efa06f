"""Turns contractions of narrow integers into sums of the target's dot products.

    y[m, n] = sum over k of (x[m, k] - zx) * (w[k, n] - zw)
    ->  sum over q of dot(word(x[m, 4q], ..., x[m, 4q + 3]), words[q, n]), corrected for the zeros

A word then takes the place of a float: it is broadcast, packed and tiled in the same way. Pairs of int16 hold centred
values, so they need no correction and never saturate. Sums are exact.
"""

from collections.abc import Callable, Sequence
from math import prod

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import ONE, Axis, Index, ceil_div, minimum
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read
from einfuse._rewrite.affine import is_zero
from einfuse._rewrite.integers import Operand, integer_product
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._tensor.ir import Input, Program, Reducer, Stage
from einfuse._tensor.patterns import estimate

_ROWS_TO_STORE_WIDE = 32  # with fewer, loading weights takes longer than widening them
_INT32 = DType.INT32


def use_dot_products(program: Program, dot: str) -> Program:
    rewriter = Rewriter(program)

    def rule(_: Stage, stage: Stage) -> Form | None:
        if stage.dtype is not _INT32 or (found := integer_product(stage)) is None:
            return None
        x, w = found.stream, found.weights
        if dot != "dot_int16" and DType.INT16 in (x.affine.value.dtype, w.affine.value.dtype):
            return None
        total = _Words(rewriter, stage, found.depth).sum(x, w, dot)
        return (
            rewriter.keep(Stage(stage.name, stage.axes, total, origins=stage.origins))
            if total.args
            else Form(stage.axes, total)
        )

    return rewriter.run(rule)


class _Words:
    """Builds the stages for one contraction, whose terms are grouped along `axis`."""

    def __init__(self, rewriter: Rewriter, stage: Stage, axis: Axis) -> None:
        self.rewriter, self.stage, self.axis = rewriter, stage, axis

    def tensor(self, name: str, value: Expr, over: Sequence[Axis] = (), more: Sequence[Axis] = ()) -> Expr:
        """A read of a new stage that holds the value, or its sum `over` some axes."""
        axes = [axis for axis in (*self.stage.all_axes, *more) if axis in value.vars and axis not in over]
        return self.rewriter.define(
            Stage(f"{self.stage.name}_{name}", axes, value, over, Reducer.SUM, self.stage.origins)
        )

    def sum(self, x: Operand, w: Operand, dot: str) -> Expr:
        """Of `(x - zero) * (w - zero)`, in int32."""
        stage, has_bytes = self.stage, w.affine.value.dtype.bits == 8
        signed = w.affine.stored_as(DType.INT8) if has_bytes else w.affine
        group = Axis("q", ceil_div(self.axis.extent, 2 if dot == "dot_int16" else 4))
        over = [group if axis is self.axis else axis for axis in stage.reduce_axes]
        if dot == "dot_int16":
            rows = prod(estimate(axis.extent, 1) for axis in stage.axes if axis not in w.at(signed.value).vars)
            if rows < _ROWS_TO_STORE_WIDE and has_bytes and w.is_fixed and is_zero(signed.zero):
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
        return self.rewriter.define(Stage(stage.name, stage.axes, term, over, Reducer.SUM, stage.origins))

    def _members(self, group: Axis, count: int, element: Callable[[Index], Expr]) -> list[Expr]:
        return [element(group.index * count + place) for place in range(count)]

    def _weights(self, value: Expr, group: Axis, count: int) -> Expr:
        """Past the end of the axis they are 0, and so are the missing bytes of a word."""

        def element(at: Index) -> Expr:
            return build.when(build.less(at, self.axis.extent), Mapper({self.axis: at}).expr(value), 0)

        missing = 32 // value.dtype.bits - count
        return build.word(*self._members(group, count, element), *[build.const(0, value.dtype)] * missing)

    def _stream(self, x: Operand, value: Expr, group: Axis, count: int) -> Expr:
        """The narrow elements are stored, padded to whole words if the axis is all of a subscript."""
        axes, last = list(x.axes), self.axis.extent - 1
        if self.axis.extent.hi % count and x.position.count(self.axis.index) == 1:
            old = axes[place := x.position.index(self.axis.index)]
            axes[place], last = Axis("padded", group.extent * count), group.extent * count - 1
            value = build.when(
                build.less(axes[place].index, old.extent), Mapper({old: axes[place].index}).expr(value), 0
            )
            if sum(self.axis in index.vars for index in x.position) > 1:
                last = self.axis.extent - 1
        # The compiler's own tensors are laid out for words. A feed serves only if it happens to be.
        if not isinstance(value, Read) or (
            isinstance(value.source, Input) and x.at(value).indices[-1].stride(self.axis) is not ONE
        ):
            value = self.rewriter.define(Stage(f"{self.stage.name}_narrow", axes, value, origins=self.stage.origins))
        narrow = Form(tuple(axes), value).at(x.position)
        return build.word(*self._members(group, count, lambda at: Mapper({self.axis: minimum(at, last)}).expr(narrow)))
