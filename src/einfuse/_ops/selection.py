"""Operators that keep as many elements as the data decides. Each counts them first, and that count becomes a size."""

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.index import maximum, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops import reductions
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.generators import full
from einfuse._ops.indexing import gather, scatter_elements
from einfuse._ops.scalars import div, sub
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


def coordinates(g: Builder, flat: Tensor, shape: Shape) -> Tensor:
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
    return coordinates(g, true_places(g, x), g.resolve(x.shape))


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
