"""How one loop of a nest cuts a span into tiles, and how its last, shorter tile is dealt with."""

from collections.abc import Callable
from functools import partial

from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Axis, Index, as_index, ceil_div, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._loops.ir import For, Statement, guarded
from einfuse._schedule.regions import Span

Body = Callable[[Span, Index], list[Statement]]  # given the tile and its number
Window = tuple[Index, Index]  # the first tile to visit, and the end


def tile_loop(name: str, span: Span, step: Index, window: Window | None, tails: int, body: Body) -> list[Statement]:
    """Visit the tiles of `span`. Unless `tails` is 0, full tiles and each kind of tail get code of their own.

    A tail of unknown length is computed as the smallest of that many sizes of tile that holds it.
    """
    if step is ONE:
        return _counted(name, span.extent, window, lambda i: body(Span.exactly(span.start + i, ONE), i))
    if tails and step.value is not None:
        return _peeled(name, span, step.value, window, tails, body)

    def tile(number: Index) -> list[Statement]:
        extent = minimum(step, span.extent - number * step)
        if span.extent % step is ZERO or (span.choices and step.value and not _tails(span.choices, step.value)):
            extent = step
        start = span.start + number * step
        if extent.value is not None:
            return body(Span.exactly(start, extent), number)
        choices = None
        if span.choices is not None and step.value is not None:
            choices = frozenset(_tails(span.choices, step.value) + [step.value] * (max(span.choices) >= step.value))
        return body(Span(start, extent, minimum(step, span.capacity), choices), number)

    count = ceil_div(span.extent, step)
    if build.less(step, span.capacity) is build.FALSE:
        return guarded(build.apply("and", build.less(0, span.extent), _visits(window, ZERO)), lambda: body(span, ZERO))
    return _counted(name, count, window, tile)


def _tails(choices: frozenset[int], step: int) -> list[int]:
    return sorted({choice % step for choice in choices} - {0})


def _visits(window: Window | None, number: Index) -> Expr:
    return build.TRUE if window is None else build.within(number - window[0], window[1] - window[0])


def _counted(
    name: str, count: Index, window: Window | None, body: Callable[[Index], list[Statement]]
) -> list[Statement]:
    if count.hi <= 1:
        return guarded(build.apply("and", build.less(0, count), _visits(window, ZERO)), lambda: body(ZERO))
    var = Axis(name, count)
    start, stop = (ZERO, count) if window is None else (window[0], minimum(window[1], count))
    statements = body(var.index)
    return [For(var, start, stop, statements)] if statements else []


def _peeled(name: str, span: Span, step: int, window: Window | None, sizes: int, body: Body) -> list[Statement]:
    most = min(span.capacity.hi, span.extent.hi)
    full, statements = span.extent // step, []
    if most >= step and (span.choices is None or max(span.choices) >= step):
        count = full if most >= 2 * step else minimum(full, 1)
        statements = _counted(name, count, window, lambda i: body(Span.exactly(span.start + i * step, ONE * step), i))
    number = ZERO if most <= step else full
    start, rest = span.start + number * step, span.extent if most <= step else span.extent % step
    tails: list[tuple[Expr, Span]] = []
    if span.choices is not None:
        tails = [(build.equal(rest, n), Span.exactly(start, as_index(n))) for n in _tails(span.choices, step)]
    elif rest is not ZERO:
        shortest = 1
        for capacity in sorted({min(most, step - 1, -(-step * part // sizes)) for part in range(1, sizes + 1)}):
            fits = build.within(rest - shortest, capacity - shortest + 1)
            extent = minimum(maximum(rest, 1), capacity)
            tail = Span(start, extent, as_index(capacity)) if extent.value is None else Span.exactly(start, extent)
            tails.append((fits, tail))
            shortest = capacity + 1
    for fits, tail in tails:
        visited = build.apply("and", fits, _visits(window, number))
        statements += guarded(visited, partial(body, tail, number))
    return statements
