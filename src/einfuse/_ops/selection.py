"""Operators that keep as many elements as the data decides. Each counts them first, and that count becomes a size."""

import math
from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.index import Index, maximum, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops import reductions
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.control import loop
from einfuse._ops.generators import full
from einfuse._ops.indexing import gather, scatter_elements
from einfuse._ops.scalars import add, div, mul, sub
from einfuse._ops.scans import cumulative
from einfuse._ops.sorting import lexical_order, order_key, top_places
from einfuse._ops.views import narrow, reshape, transpose
from einfuse._tensor.ir import Reducer, Scatter, Shape, Tensor, make_axes, row_major_strides


def true_places(g: Builder, mask: Tensor) -> Tensor:
    """Where the elements that are not zero lie, counted in row-major order."""
    key = true_places, mask
    if key not in g.memo:
        ones = cast(g, cast(g, reshape(g, mask, [mask.size]), DType.BOOL), DType.INT64)
        counts = cumulative(g, ones, 0, Reducer.SUM, exclusive=True, reverse=False)
        # Every element writes where the next true one belongs, and that one writes last.
        (axis,) = make_axes(ones.shape)
        position = build.lookup(counts[axis.index], axis.extent)
        places = Scatter(
            "places", full(g, ones.shape, build.index_value(0)), [axis], [position], build.index_value(axis.index)
        )
        total = g.measure(reductions.total(g, ones, [0])[0])
        g.require(axis.extent - total, "{} elements cannot be chosen from {}", total, axis.extent)
        g.memo[key] = narrow(g, places, 0, 0, total)
    found: Tensor = g.memo[key]
    return found


def _coordinates(g: Builder, flat: Tensor, shape: Shape) -> Tensor:
    """A row of subscripts for each axis."""

    def body(i: Shape) -> Expr:
        value = flat[i[1]]
        for axis, (stride, extent) in enumerate(zip(row_major_strides(shape), shape, strict=True)):
            own = div(flat[i[1]], build.index_value(stride))
            own = apply("rem", own, build.index_value(extent)) if axis else own
            value = select(build.less(i[0], axis), value, own)
        return value

    return g.compute("coordinates", [len(shape), flat.shape[0]], body)


def nonzero(g: Builder, x: Tensor) -> Tensor:
    """`numpy.array(numpy.nonzero(x))`."""
    return _coordinates(g, true_places(g, x), g.resolve(x.shape))


def compress(g: Builder, x: Tensor, condition: Tensor, axis: int) -> Tensor:
    """The slices along `axis` for which `condition` holds. Where one is longer than the other, the rest is ignored."""
    check_rank(condition, 1, 1)
    length = minimum(*g.resolve([condition.shape[0], x.shape[axis_of(axis, x.rank)]]))
    condition = condition if length is condition.shape[0] else narrow(g, condition, 0, 0, length)
    return gather(g, x, true_places(g, condition), axis)


def unique(g: Builder, x: Tensor, axis: int, is_sorted: bool) -> list[Tensor]:
    """The distinct slices along `axis`; where each first occurs; which of them each slice is; and their counts."""
    axis = axis_of(axis, x.rank)
    n, width = x.shape[axis], product(replaced(x.shape, axis))
    rows = reshape(g, transpose(g, x, [axis, *range(axis), *range(axis + 1, x.rank)]), [n, width])
    keys = elementwise(g, "key", order_key, rows)
    order = top_places(g, reshape(g, rows, [n]), n, False) if width.value == 1 else lexical_order(g, keys)
    ordered = gather(g, keys, order, 0)

    def differs(i: Shape, k: Shape) -> Expr:
        return apply("ne", ordered[i[0], k[0]], ordered[maximum(i[0] - 1, 0), k[0]])

    changes = g.reduce("differs", [n], [width], Reducer.ANY, differs)
    is_first = g.compute("is_first", [n], lambda i: apply("or", build.less(i[0], 1), changes[i]))
    starts = true_places(g, is_first)
    (total,) = starts.shape

    def count(i: Shape) -> Expr:
        return sub(build.when(build.less(i[0] + 1, total), starts[i[0] + 1], build.index_value(n)), starts[i])

    counts: Tensor = g.compute("counts", [total], count)
    firsts = gather(g, order, starts, 0)
    groups = cumulative(g, cast(g, changes, DType.INT64), 0, Reducer.SUM, exclusive=False, reverse=False)
    if not is_sorted:
        by_place = top_places(g, cast(g, firsts, DType.UINT32), total, False)
        firsts, counts = gather(g, firsts, by_place, 0), gather(g, counts, by_place, 0)
        numbers = g.compute("numbers", [total], lambda i: build.index_value(i[0]))
        groups = gather(g, _unpermuted(g, numbers, by_place), groups, 0)
    return [gather(g, x, firsts, axis), firsts, _unpermuted(g, groups, order), counts]


def _unpermuted(g: Builder, values: Tensor, order: Tensor) -> Tensor:
    return scatter_elements(g, full(g, values.shape, build.const(0, values.dtype)), order, values, 0, None)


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
    """Rows of (image, class, box). Each trip of a loop picks the best remaining box of every image and class."""
    check_rank(scores, 3, 3)
    images, classes, n = scores.shape
    g.equate_shapes(boxes.shape, [images, n, 4], "the boxes and four corners for each score")
    count = n
    if threshold is not None:
        passes = elementwise(g, "passes", lambda score: apply("lt", threshold, score), scores)
        scores = elementwise(g, "score", lambda keep, score: select(keep, score, -math.inf), passes, scores)
        counts = reductions.total(g, cast(g, passes, DType.INT32), [2])
        count = g.measure(reductions.reduce(g, counts, [0, 1], Reducer.MAX)[0, 0, 0])
    order = top_places(g, scores, count, True)
    alive = g.compute(
        "alive",
        order.shape,
        lambda i: (
            build.TRUE
            if threshold is None
            else apply("lt", build.index_value(i[2]), build.cast(counts[i[0], i[1], 0], DType.INT64))
        ),
    )

    def corner(which: int) -> Tensor:
        def body(i: Shape) -> Expr:
            return _corners([boxes[i[0], build.lookup(order[i], n), k] for k in range(4)], is_centred)[which]

        return g.compute("corner", order.shape, body)

    corners, none = list(map(corner, range(4))), build.index_value(count)

    def step(_: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        left = states[1]
        best = g.reduce(
            "best",
            [images, classes],
            [count],
            Reducer.MIN,
            lambda i, k: select(left[i + k], build.index_value(k[0]), none),
        )

        def at_best(i: Shape) -> Shape:
            return (*i[:2], build.lookup(apply("min", best[i[:2]], sub(none, 1)), count))

        def survives(i: Shape) -> Expr:
            covers = apply("lt", overlap, _overlap([x[i] for x in corners], [x[at_best(i)] for x in corners]))
            return build.all_of([left[i], apply("lt", best[i[:2]], build.index_value(i[2])), apply("not", covers)])

        following = g.compute("alive", left.shape, survives)
        picked = g.compute("picked", best.shape, lambda i: select(apply("lt", best[i], none), order[at_best(i)], -1))
        return [g.reduce("any", [], left.shape, Reducer.ANY, lambda _, k: following[k]), following, picked]

    *_, picks = loop(g, minimum(most, count), [full(g, [], build.TRUE), alive], step, is_conditional=True)
    picks = transpose(g, picks, [1, 2, 0])
    places = true_places(g, elementwise(g, "is_picked", lambda pick: apply("le", 0, pick), picks))
    owners, picked = _coordinates(g, places, picks.shape), gather(g, reshape(g, picks, [picks.size]), places, 0)
    return g.compute(
        "selected", [places.shape[0], 3], lambda i: select(build.less(i[1], 2), owners[i[::-1]], picked[i[0]])
    )
