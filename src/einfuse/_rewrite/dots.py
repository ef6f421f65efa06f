"""Turns contractions of narrow integers into sums of the target's dot products.

    y[m, n] = sum over k of (x[m, k] - zx) * (w[k, n] - zw)
    ->  sum over q of dot(word(x[m, 4q], ..., x[m, 4q + 3]), words[q, n]), corrected for the zeros

A word then takes the place of a float: it is broadcast, packed and tiled in the same way. Pairs of int16 hold centred
values, so they need no correction and never saturate. Sums are exact.
"""

from collections.abc import Sequence
from math import prod

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import ONE, ZERO, Axis, Index, ceil_div, round_up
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
                pairs = cast(word_of(w.at(signed.value), self.axis, group, 2), DType.INT16)
                weights = apply("unpack_int8", cast(self.tensor("pairs", pairs, more=[group]), _INT32))
            else:
                weights = self.tensor("words", word_of(w.at(w.affine.centered), self.axis, group, 2), more=[group])
            return self._sum(apply(dot, self._stream(x, x.affine.centered, group, 2), weights), over)
        stream = x.affine.stored_as(DType.UINT8 if dot == "dot_uint8" else DType.INT8)
        weights = self.tensor("words", word_of(w.at(signed.value), self.axis, group, 4), more=[group])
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

    def _stream(self, x: Operand, value: Expr, group: Axis, count: int) -> Expr:
        axes, value, is_padded = padded_to_words(value, x.axes, x.position, self.axis, count)
        # The compiler's own tensors are laid out for words. A feed serves only if it happens to be.
        if not isinstance(value, Read) or (
            isinstance(value.source, Input) and x.at(value).indices[-1].stride(self.axis) is not ONE
        ):
            value = self.rewriter.define(Stage(f"{self.stage.name}_narrow", axes, value, origins=self.stage.origins))
        return word_of(Form(axes, value).at(x.position), self.axis, group, count, is_padded)


def word_of(element: Expr, axis: Axis, group: Axis, count: int, is_padded: bool = False) -> Expr:
    """The `count` elements of a group along the axis. Past its end they are 0, and so are a word's missing bytes."""
    places = [group.index * count + place for place in range(count)]
    members = [
        build.when(build.TRUE if is_padded else build.less(at, axis.extent), Mapper({axis: at}).expr(element), 0)
        for at in places
    ]
    return build.word(*members, *[build.const(0, element.dtype)] * (32 // element.dtype.bits - count))


def padded_to_words(
    value: Expr, axes: tuple[Axis, ...], position: Sequence[Index], depth: Axis, count: int
) -> tuple[tuple[Axis, ...], Expr, bool]:
    """A value over `axes`, with zeros up to a whole word if `depth` is all of one subscript; and whether it is."""
    places = [place for place, index in enumerate(position) if depth in index.vars]
    if depth.extent % count is ZERO or len(places) != 1 or position[places[0]] is not depth.index:
        return axes, value, False
    old, padded = axes[places[0]], Axis("padded", round_up(depth.extent, count))
    inside = build.when(build.less(padded.index, depth.extent), Mapper({old: padded.index}).expr(value), 0)
    return tuple(padded if axis is old else axis for axis in axes), inside, True
