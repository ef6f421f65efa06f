"""Cuts a loop where a condition on its axis flips, so that each piece runs without the test.

for i in 34: y[i] = x[i - 1] if 1 <= i < 33 else 0   ->   y[0] = 0;  for i in 32: y[i + 1] = x[i];  y[33] = 0
"""

from dataclasses import dataclass

from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, ceil_div, maximum, minimum
from einfuse._expr.mapper import Mapper
from einfuse._expr.memo import remembered
from einfuse._expr.scalar import Const, Expr, NonNeg, When, postorder
from einfuse._schedule.regions import Span, Spans


@dataclass(frozen=True)
class Piece:
    """Where `condition` holds, `body` is computed over `spans`."""

    condition: Expr
    spans: Spans
    body: Expr


def cut(body: Expr, axes: tuple[Axis, ...], spans: Spans, along: int | None) -> list[Piece] | None:
    """One or two pieces in which the outermost condition that can be settled here is; None if there is none."""
    fixed: dict[Var, Index] = {axis: span.start for axis, span in zip(axes, spans, strict=True) if span.extent is ONE}
    for condition in conditions(body):
        free = {var for var in condition.vars if var in axes and var not in fixed}
        index = condition.index.substitute(fixed)
        if not free:
            test = build.nonneg(index)
            sides = [(test, True), (build.apply("not", test), False)]
            return [Piece(t, spans, _assume(body, condition, holds)) for t, holds in sides if t is not build.FALSE]
        if along is None or free != {axes[along]}:
            continue
        axis, span = axes[along], spans[along]
        slope = index.stride(axis)
        if slope is None or not slope.value:
            continue
        decided = build.nonneg(index.substitute({axis: span.start + Axis("probe", span.extent).index}))
        if isinstance(decided, Const):
            return [Piece(build.TRUE, spans, _assume(body, condition, bool(decided.value)))]
        rest, rising = index - slope * axis.index, slope.value > 0
        flip = ceil_div(-rest, slope) if rising else rest // -slope + 1
        before = minimum(maximum(flip - span.start, 0), span.extent)
        parts = [(ZERO, before, not rising), (before, span.extent - before, rising)]
        return [
            Piece(build.TRUE, _narrowed(spans, along, offset, extent), _assume(body, condition, holds))
            for offset, extent, holds in parts
        ]
    return None


def _narrowed(spans: Spans, along: int, offset: Index, extent: Index) -> Spans:
    start = spans[along].start + offset
    span = Span(start, extent, spans[along].capacity) if extent.value is None else Span.exactly(start, extent)
    return (*spans[:along], span, *spans[along + 1 :])


@remembered
def _assume(body: Expr, condition: Expr, holds: bool) -> Expr:
    return Mapper({}, known={condition: build.TRUE if holds else build.FALSE}).expr(body)


@remembered
def conditions(body: Expr) -> list[NonNeg]:
    """The comparisons of indices that guard something, outermost first."""
    tests = [node.args[0] for node in reversed(list(postorder([body]))) if isinstance(node, When)]
    return [part for part in postorder(tests) if isinstance(part, NonNeg) and not part.index.lookups]
