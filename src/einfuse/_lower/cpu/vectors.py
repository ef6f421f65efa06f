"""Vector accesses that are not contiguous, and reductions across lanes, as loads and shuffles."""

from collections.abc import Sequence

from einfuse._expr.build import TRUE
from einfuse._expr.index import Index, minimum
from einfuse._expr.memo import remembered
from einfuse._expr.scalar import Expr
from einfuse._loops.ir import Buffer, Lane, Load, Shuffle
from einfuse._lower.storage import power_of_two_above
from einfuse._tensor.ir import Reducer

LARGEST_SHUFFLED_STRIDE = 4
_QUAD = 4


def run_of(buffer: Buffer, first: Index, count: int, width: int) -> Expr:
    """`count` consecutive elements, at the start of a vector of `width`."""
    lane = Lane(width, count)
    return Load(buffer, first + lane.index, TRUE, lane, buffer.spare > 0)


def strided(buffer: Buffer, first: Index, stride: int, lane: Lane) -> Expr:
    """Elements a small `stride` apart, forward or backward, picked out of the run that holds them."""
    count = (lane.active - 1) * abs(stride) + 1
    origin = 0 if stride > 0 else count - 1
    run = run_of(buffer, first - origin, count, max(power_of_two_above(count), 2))
    picks = tuple(origin + min(place, lane.active - 1) * stride for place in range(lane.width))
    return Shuffle(run, run, picks, lane)


@remembered
def transposed(buffer: Buffer, first: Index, stride: Index, lane: Lane, last: Index, count: int) -> list[Expr]:
    """For each `j < count`, the vector of `buffer[first + min(lane, last) * stride + j]`, from one load a lane."""
    if buffer.dtype.bytes == _QUAD and count >= _QUAD <= lane.width:
        starts = [first + stride * minimum(row, last) for row in range(lane.width)]
        quads = [_transposed_quad(buffer, starts, column, count, lane) for column in range(0, count, _QUAD)]
        return [vector for quad in quads for vector in quad][:count]
    width = power_of_two_above(count)
    rows = [run_of(buffer, first + stride * minimum(row, last), count, width) for row in range(lane.width)]
    length = width
    while length < lane.width:
        length *= 2
        rows = _pairwise(rows, range(length), lane)
    # The rows now form one long vector, of which column j is every `width`-th element from j.
    columns = [rows]
    while len(columns) < width:
        if len(columns[0]) == 1:
            halves = [(rows[0], rows[0]) for rows in columns]
            length //= 2
            columns = [[Shuffle(*pair, tuple(range(odd, 2 * length, 2)), lane)] for odd in (0, 1) for pair in halves]
        else:
            columns = [_pairwise(rows, range(odd, 2 * length, 2), lane) for odd in (0, 1) for rows in columns]
    return [rows[0] for rows in columns[:count]]


def _transposed_quad(buffer: Buffer, starts: Sequence[Index], column: int, count: int, lane: Lane) -> list[Expr]:
    """Four columns. The loads put each row in its 128-bit part, so that no shuffle has to cross between parts."""
    rows = []
    for row in range(_QUAD):
        parts = [run_of(buffer, start + column, min(count - column, _QUAD), _QUAD) for start in starts[row::_QUAD]]
        while len(parts) > 1:
            parts = _pairwise(parts, range(2 * lane.width // len(parts)), lane)
        rows += parts

    def in_each_part(a: Expr, b: Expr, picks: tuple[int, ...]) -> Expr:
        places = [pick % _QUAD + lane.width * (pick >= _QUAD) for pick in picks]
        return Shuffle(a, b, tuple(part + place for part in range(0, lane.width, _QUAD) for place in places), lane)

    pairs = [[in_each_part(rows[n], rows[n + 1], picks) for n in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [in_each_part(a, b, picks) for a, b in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _pairwise(vectors: Sequence[Expr], picks: range, lane: Lane) -> list[Expr]:
    return [Shuffle(a, b, tuple(picks), lane) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]


def across_lanes(reducer: Reducer, vectors: Sequence[Expr], lane: Lane | None) -> Expr:
    """All the elements of `vectors`, combined as a tree."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=False)
        vectors = [*(reducer.combine(a, b) for a, b in pairs), *vectors[len(vectors) // 2 * 2 :]]
    total, half = vectors[0], lane.width // 2 if lane else 0
    while lane and half:
        low, high = (Shuffle(total, total, tuple(range(start, start + half)), lane) for start in (0, half))
        total, half = reducer.combine(low, high), half // 2
    return total
