"""Reads and writes of strided boxes. They look through what made their operand, where that saves work."""

from collections.abc import Sequence
from typing import NamedTuple

from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import ZERO, Index, as_index, ceil_div, is_nonneg, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._frontends.python.record import Node
from einfuse._frontends.python.tracing import ACTIVE, decide
from einfuse._ops import sorting
from einfuse._ops.builder import Builder, is_positive
from einfuse._ops.subscripts import flip
from einfuse._ops.views import narrow
from einfuse._tensor import ir


class Span(NamedTuple):
    """The places `start + i * step` along one axis, for `i` in `range(length)`."""

    start: Index
    length: Index
    step: int = 1

    @property
    def ends(self) -> tuple[Index, Index]:
        """The least place and the greatest."""
        last = self.start + (self.length - 1) * self.step
        return (self.start, last) if self.step > 0 else (last, self.start)


Box = tuple[Span, ...]


def _can_decide(index: Index) -> bool:
    """A trace takes the side that holds now, which keeps extents simple. It is traced again if that changes."""
    trace = ACTIVE.get()
    return trace is not None and index.vars <= trace.sizes.keys()


def _least(a: Index, b: Index) -> Index:
    return (a if decide(b - a) else b) if _can_decide(b - a) else minimum(a, b)


def from_front(place: Index, n: Index) -> Index:
    return place + n * (int(not decide(place)) if _can_decide(place) else is_positive(-place))


def span_of(start: Index | None, stop: Index | None, step: int, n: Index) -> Span:
    """As Python's `slice.indices` has it."""
    if not step:
        raise ProgramError("a slice's step cannot be 0")
    low, high = (ZERO, n) if step > 0 else (as_index(-1), n - 1)

    def bound(given: Index | None, default: Index) -> Index:
        return default if given is None else _least(-_least(-from_front(given, n), -low), high)

    first, last = (bound(start, low), bound(stop, high)) if step > 0 else (bound(start, high), bound(stop, low))
    length = -_least(first - last if step > 0 else last - first, ZERO)
    count = ceil_div(length, abs(step))
    return Span(first, count, step if count.hi > 1 else 1)


def _box(g: Builder, x: ir.Tensor, box: Sequence[tuple[Index, Index, int]]) -> ir.Tensor:
    for (start, count, step), n in zip(box, x.shape, strict=True):
        # These hold by the making of a span, but only a guard lets later passes know.
        low, high = Span(start, count, step).ends
        for room in (count, low * minimum(count, 1), (n - 1 - high) * minimum(count, 1)):
            g.require(room, "a slice leaves an axis of {}", n)
    shape = [count for _, count, _ in box]
    return g.compute(
        "slice", shape, lambda i: x[[start + j * step for j, (start, _, step) in zip(i, box, strict=True)]]
    )


def _assign(g: Builder, x: ir.Tensor, box: Sequence[tuple[Index, Index, int]], values: ir.Tensor) -> ir.Tensor:
    def body(i: ir.Shape) -> Expr:
        conditions, position = [], []
        for index, (start, count, step) in zip(i, box, strict=True):
            offset = index - start if step > 0 else start - index
            conditions += [build.within(offset, count * abs(step)), build.equal(offset % abs(step), 0)]
            position.append(ZERO if count.value == 1 else offset // abs(step))
        return build.when(build.all_of(conditions), values[position], x[i])

    return g.compute("assign", x.shape, body)


def sorted_along(g: Builder, x: ir.Tensor, axis: int, gives_places: bool) -> ir.Tensor:
    return sorting.top_k(g, x, x.shape[axis], axis, largest=False)[1] if gives_places else sorting.sort(g, x, axis)


def _sorted_end(g: Builder, x: ir.Tensor, axis: int, gives_places: bool, count: Index, is_last: bool) -> ir.Tensor:
    """The first or the last `count` of `sorted_along`."""
    if not is_last:
        return sorting.top_k(g, x, count, axis, largest=False)[gives_places]
    # Of equal elements the later come last, so they are the better.
    found = narrow(g, sorting.top_k(g, flip(g, x, [axis]), count, axis, True)[gives_places], axis, count - 1, count, -1)
    if not gives_places:
        return found
    return g.compute(
        "places", found.shape, lambda i: build.apply("sub", build.index_value(x.shape[axis] - 1), found[i])
    )


def _is_whole(box: Box, node: Node) -> bool:
    return all(span == (ZERO, n, 1) for span, n in zip(box, node.outline.shape, strict=True))


def _are_apart(a: Box, b: Box) -> bool:
    pairs = [(one.ends, other.ends) for one, other in zip(a, b, strict=True)]
    return any(is_nonneg(p[0] - q[1] - 1) or is_nonneg(q[0] - p[1] - 1) for p, q in pairs)


def read_box(node: Node, box: Box, measured: Sequence[Node]) -> Node:
    while node.operator in (_assign, _box) and not _is_whole(box, node):
        base, earlier = node.arguments[0], tuple(Span(*span) for span in node.arguments[1])
        if node.operator is _box:
            pairs = zip(earlier, box, strict=True)
            box = tuple(Span(a.start + b.start * a.step, b.length, a.step * b.step) for a, b in pairs)
        elif earlier == box:
            values: Node = node.arguments[2]
            return values
        elif not _are_apart(earlier, box):
            break
        node, measured = base, [*measured, *node.measured]
    if _is_whole(box, node):
        return node
    if node.operator is sorted_along:
        node, box = _sorted_part(node, box, measured)
    return Node(_box, node, box, measured=measured)


def _sorted_part(node: Node, box: Box, measured: Sequence[Node]) -> tuple[Node, Box]:
    """`sort(x)[:10]` needs only the least ten."""
    axis = node.arguments[1]
    n, span = node.outline.shape[axis], box[axis]
    low, high = span.ends
    count, is_last = min((high + 1, False), (n - low, True), key=lambda choice: choice[0].hi)
    if span.length.lo < 1 or 2 * count.hi > n.hi:
        return node, box
    moved = span._replace(start=span.start - (n - count) * int(is_last))
    part = Node(_sorted_end, *node.arguments, maximum(count, 0), is_last, measured=measured)
    return part, (*box[:axis], moved, *box[axis + 1 :])


def write_box(node: Node, box: Box, values: Node, measured: Sequence[Node]) -> Node:
    if _is_whole(box, node):
        return values
    if node.operator is _assign and node.arguments[1] == box:
        node = node.arguments[0]
    return Node(_assign, node, box, values, measured=measured)
