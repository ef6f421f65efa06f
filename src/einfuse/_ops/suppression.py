"""Non-maximum suppression.

Nothing is sorted. Each class keeps the best score of each block of boxes, and each trip of a loop takes the next best
box of every class and compares it with those already chosen. So the work is what a heap's would be, across all classes
at once. When the trips that chose nothing have cost as much as comparing all boxes would, it does that.
"""

import functools
import math
from collections.abc import Callable, Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, index_value, select
from einfuse._expr.index import Index, ceil_div, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import elementwise
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.control import branch, loop
from einfuse._ops.generators import full
from einfuse._ops.indexing import gather
from einfuse._ops.scalars import add, div, mul, sub
from einfuse._ops.selection import coordinates, nonzero, true_places
from einfuse._ops.sorting import check_length, packed, place_in, sort_key
from einfuse._ops.views import reshape, transpose
from einfuse._tensor.ir import Reducer, Shape, Tensor

_NONE = DType.INT64.highest  # as a score that is packed with its box
_USUAL_BOXES = 8192
_SLOTS = 16  # for chosen boxes are added at a time
_OVERLAPS_A_MISS = 1024  # taking a row's next box costs as much as so many comparisons in a sweep
_MISSES_A_TRIP = 8  # and a trip, however few its rows, as much as so many of those


def _corners(box: Sequence[Expr], is_centred: bool) -> list[Expr]:
    """The least and the greatest coordinate along one axis, and then along the other."""
    pairs = [(box[axis], box[axis + 2]) for axis in range(2)]
    if is_centred:
        return [end for middle, size in pairs for end in (sub(middle, div(size, 2)), add(middle, div(size, 2)))]
    return [apply(extreme, *pair) for pair in pairs for extreme in ("min", "max")]


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """The area of two boxes' intersection over that of their union; 0 if they do not meet."""
    sides = [apply("max", sub(apply("min", a[x + 1], b[x + 1]), apply("max", a[x], b[x])), 0) for x in (0, 2)]
    common, areas = mul(*sides), [mul(sub(box[1], box[0]), sub(box[3], box[2])) for box in (a, b)]
    return select(apply("lt", 0, common), div(common, sub(add(*areas), common)), 0)


def non_max_suppression(
    g: Builder, boxes: Tensor, scores: Tensor, most: Index, overlap: Expr, threshold: Expr | None, is_centred: bool
) -> Tensor:
    """Rows of (image, class, box)."""
    check_rank(scores, 3, 3)
    g.equate_shapes(boxes.shape, [scores.shape[0], scores.shape[2], 4], "the boxes and four corners for each score")
    check_length(g, scores.shape[2])
    search = _Search(g, boxes, scores, most, overlap, threshold, is_centred)
    trips = search.n * minimum(search.rows, 1)
    picks = transpose(g, loop(g, trips, search.first_states(), search.step, is_conditional=True)[-1], [1, 0])
    places = true_places(g, elementwise(g, "is_picked", lambda pick: apply("le", 0, pick), picks))
    owners, picked = coordinates(g, places, picks.shape), gather(g, reshape(g, picks, [picks.size]), places, 0)

    def selected(i: Shape) -> Expr:
        owner = search.live[minimum(i[1], 1), build.lookup(owners[0, i[0]], search.rows)]
        return select(build.less(i[1], 2), owner, picked[i[0]])

    return g.compute("selected", [places.shape[0], 3], selected)


class _Search:
    """A row is an image and a class with a box above the threshold, as most classes of a real picture have not."""

    def __init__(
        self,
        g: Builder,
        boxes: Tensor,
        scores: Tensor,
        most: Index,
        overlap: Expr,
        threshold: Expr | None,
        is_centred: bool,
    ) -> None:
        self.g, self.boxes, self.scores, self.is_centred = g, boxes, scores, is_centred
        self.overlap, self.threshold = overlap, threshold
        *self.owners, self.n = g.resolve(scores.shape)
        self.width = 1 << max(math.isqrt(self.n.value or _USUAL_BOXES).bit_length(), 4)
        self.blocks, self.most = ceil_div(self.n, self.width), index_value(minimum(most, self.n))
        self.minima = minima = self._block_minima(self.owners, lambda i, place: self._word(i[:2], place))
        has_any = g.reduce(
            "any", self.owners, [self.blocks], Reducer.ANY, lambda i, k: apply("lt", minima[i + k], _NONE)
        )
        self.live = nonzero(g, has_any)
        self.rows = self.live.shape[1]

    def _owner(self, row: Index) -> Shape:
        return tuple(build.lookup(self.live[axis, row], extent) for axis, extent in enumerate(self.owners))

    def _word(self, owner: Shape, place: Index) -> Expr:
        own = packed(sort_key(score := self.scores[(*owner, place)], True), index_value(place))
        return own if self.threshold is None else select(apply("lt", self.threshold, score), own, _NONE)

    def _least(
        self, shape: Sequence[Index], block: Callable[[Shape], Index], word: Callable[[Shape, Index], Expr]
    ) -> Tensor:
        """For each point of `shape`, the least word in its block."""

        def member(i: Shape, k: Shape) -> Expr:
            place = block(i) * self.width + k[0]
            return build.when(build.less(place, self.n), word(i, place), _NONE)

        return self.g.reduce("least", shape, [self.width], Reducer.MIN, member)

    def _block_minima(self, rows: Sequence[Index], word: Callable[[Shape, Index], Expr]) -> Tensor:
        return self._least([*rows, self.blocks], lambda i: i[-1], word)

    def _corners(self, shape: Sequence[Index], place: Callable[[Shape], Index]) -> list[Tensor]:
        def corner(which: int, i: Shape) -> Expr:
            return _corners([self.boxes[self._owner(i[0])[0], place(i), k] for k in range(4)], self.is_centred)[which]

        return [self.g.compute("corner", shape, functools.partial(corner, which)) for which in range(4)]

    def _covered(self, corners: Sequence[Tensor], chosen: Sequence[Tensor]) -> Tensor:
        def covers(i: Shape, k: Shape) -> Expr:
            return apply("lt", self.overlap, _overlap([x[i] for x in corners], [x[i[0], k[0]] for x in chosen]))

        return self.g.reduce("covered", corners[0].shape, chosen[0].shape[1:], Reducer.ANY, covers)

    def first_states(self) -> list[Tensor]:
        g, rows, zero = self.g, self.rows, index_value(0)
        bests = g.compute("bests", [rows, self.blocks], lambda i: self.minima[(*self._owner(i[0]), i[1])])
        alive, empty = full(g, [rows, self.n], build.TRUE), full(g, [rows, 0], build.const(0, self.boxes.dtype))
        return [
            full(g, [], build.TRUE),
            bests,
            alive,
            full(g, [rows], zero),
            full(g, [], zero),
            full(g, [], zero),
            *[empty] * 4,
        ]

    def step(self, _: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """`chosen` has the corners of each row's `counts` boxes, and then zeros: a box of no area covers nothing."""
        g, rows, (_, before, was_alive, counts, fullest, waste, *chosen) = self.g, self.rows, states
        for x in chosen:
            g.equate(x.shape[1], chosen[0].shape[1], "{} corners are not {}")
        slots = (g.measure(div(fullest[()], _SLOTS)) + 1) * _SLOTS
        is_due = apply("lt", index_value(rows * self.n * chosen[0].shape[1] // _OVERLAPS_A_MISS), waste[()])
        bests, alive = branch(
            g, g.measure(is_due), lambda: self._swept(before, was_alive, chosen), lambda: [before, was_alive]
        )
        best = g.reduce("best", [rows], [self.blocks], Reducer.MIN, lambda i, k: bests[i + k])
        box = g.compute("box", [rows], lambda i: select(apply("lt", best[i], _NONE), place_in(best[i]), 0))

        def behind_best(i: Shape, place: Index) -> Expr:
            other = self._word(self._owner(i[0]), place)
            return select(apply("and", alive[i[0], place], apply("lt", best[i], other)), other, _NONE)

        def with_taken(old: Tensor, new: Tensor) -> Tensor:
            def body(i: Shape) -> Expr:
                is_here = apply("and", taken[i[0]], apply("eq", counts[i[0]], index_value(i[1])))
                return select(is_here, new[i[0]], build.when(build.less(i[1], old.shape[1]), old[i], 0))

            return g.compute("chosen", [rows, slots], body)

        runner_up = self._least([rows], lambda i: build.lookup(div(box[i], self.width), self.blocks), behind_best)
        corners = self._corners([rows], lambda i: build.lookup(box[i], self.n))
        is_open = g.compute(
            "open", [rows], lambda i: apply("and", apply("lt", best[i], _NONE), apply("lt", counts[i], self.most))
        )
        covered = self._covered(corners, chosen)
        taken = g.compute("taken", [rows], lambda i: apply("and", is_open[i], apply("not", covered[i])))
        totals = g.compute("counts", [rows], lambda i: add(counts[i], build.cast(taken[i], DType.INT64)))
        missed = g.reduce("missed", [], [rows], Reducer.ANY, lambda _, k: apply("and", is_open[k], covered[k]))
        wasted = select(missed[()], index_value(rows + _MISSES_A_TRIP), 0)
        return [
            g.reduce("more", [], [rows], Reducer.ANY, lambda _, k: is_open[k]),
            g.compute(
                "bests", bests.shape, lambda i: select(apply("eq", bests[i], best[i[0]]), runner_up[i[0]], bests[i])
            ),
            alive,
            totals,
            g.reduce("fullest", [], [rows], Reducer.MAX, lambda _, k: totals[k]),
            g.compute("waste", [], lambda _: add(select(is_due, 0, waste[()]), wasted)),
            *map(with_taken, chosen, corners),
            g.compute("picked", [rows], lambda i: select(taken[i], box[i], -1)),
        ]

    def _swept(self, bests: Tensor, was_alive: Tensor, chosen: Sequence[Tensor]) -> list[Tensor]:
        """The blocks' best scores, and which boxes are left, once all that the chosen ones cover is dropped."""
        covered = self._covered(self._corners([self.rows, self.n], lambda i: i[1]), chosen)
        alive = self.g.compute("alive", was_alive.shape, lambda i: apply("and", was_alive[i], apply("not", covered[i])))

        def unseen(i: Shape, place: Index) -> Expr:
            word = self._word(self._owner(i[0]), place)
            return select(apply("and", alive[i[0], place], apply("le", bests[i], word)), word, _NONE)

        return [self._block_minima([self.rows], unseen), alive]
