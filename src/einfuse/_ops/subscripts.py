"""NumPy's advanced indexing, and writes to slices."""

from collections.abc import Callable, Mapping, Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ONE, Index
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import broadcast_shapes, elementwise, expand, subscripts
from einfuse._ops.builder import Builder, replaced
from einfuse._ops.indexing import checked_position, reducer_for
from einfuse._tensor.ir import Reducer, Scatter, Shape, Tensor, indices_of, make_axes


def from_front_only(g: Builder, indices: Tensor) -> Tensor:
    """For operators in which a negative index is a mistake: it becomes one that the run refuses."""

    def checked(value: Expr) -> Expr:
        value = build.cast(value, DType.INT64)
        return build.select(build.apply("lt", value, 0), DType.INT64.highest, value)

    return elementwise(g, "index", checked, indices)


def _selection(g: Builder, x: Tensor, indices: Mapping[int, Tensor]) -> tuple[Shape, Callable[[Shape], list[Index]]]:
    """The shape of what the indices select, and the place in `x` of each of its elements."""
    joint = broadcast_shapes(g, *(index.shape for index in indices.values()))
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    others = [extent for axis, extent in enumerate(x.shape) if axis not in indices]

    def place(i: Shape) -> list[Index]:
        at, rest = i[start : start + len(joint)], iter(i[:start] + i[start + len(joint) :])
        looked_up = {axis: index[subscripts(g, index.shape, joint, at)] for axis, index in indices.items()}
        return [
            checked_position(looked_up[axis], n) if axis in indices else next(rest) for axis, n in enumerate(x.shape)
        ]

    return (*others[:start], *joint, *others[start:]), place


def select(g: Builder, x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """`x[...]` with these integer tensors for some axes, and the others whole."""
    shape, place = _selection(g, x, indices)
    return g.compute("gather", shape, lambda i: x[place(i)])


def assign(g: Builder, x: Tensor, indices: Mapping[int, Tensor], values: Tensor, reducer: Reducer | None) -> Tensor:
    """A copy of `x` with `values`, broadcast, at the places that `select` reads."""
    shape, place = _selection(g, x, indices)
    spread, axes = expand(g, values, shape), make_axes(g.resolve(shape))
    i = indices_of(axes)
    return Scatter(
        "scatter", x, axes, place(i), spread[(0,) * (spread.rank - len(i)) + i], reducer_for(reducer, x.dtype)
    )


def assign_slice(g: Builder, x: Tensor, values: Tensor, axis: int, start: Index, step: Index = ONE) -> Tensor:
    """A copy of `x` with `values` along one axis from `start` on, where the caller knows them to fit."""

    def body(i: Shape) -> Expr:
        offset = i[axis] - start
        inside = build.all_of([build.within(offset, values.shape[axis] * step), build.equal(offset % step, 0)])
        return build.when(inside, values[replaced(i, axis, offset // step)], x[i])

    return g.compute("assign", x.shape, body)


def flip(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return g.compute("flip", x.shape, lambda i: x[[x.shape[a] - 1 - j if a in axes else j for a, j in enumerate(i)]])
