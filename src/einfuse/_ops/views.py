"""Operators that only rearrange: each is a stage whose body is one read."""

import itertools
import operator
from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import LARGEST_SIZE, ONE, ZERO, Index, IndexLike, as_index, ceil_div, maximum, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder, axes_of, axis_of, check_rank, clamp, is_positive, replaced
from einfuse._ops.scalars import add, clip, div, sub
from einfuse._tensor.ir import Shape, Tensor, row_major_strides

_NO_END = 10**9  # exporters write "to the edge" as this, or as the largest int32 or int64


def flat_index(position: Sequence[Index], shape: Sequence[Index]) -> Index:
    """How far `position` is into `shape`, in row-major order."""
    return sum(map(operator.mul, position, row_major_strides(shape)), ZERO)


def unflatten(flat: Index, shape: Sequence[Index]) -> Shape:
    """The inverse of `flat_index`."""
    strides = row_major_strides(shape)
    return tuple(flat // stride % shape[place] if place else flat // stride for place, stride in enumerate(strides))


def reshape(g: Builder, x: Tensor, shape: Sequence[IndexLike]) -> Tensor:
    """The same elements in row-major order. One extent may be -1, which stands for what the others leave."""
    old, new = g.resolve(x.shape), g.resolve(shape)
    given = [extent for extent in new if extent.value != -1]
    for extent in given:
        g.require(extent, "cannot reshape to an extent of {}", extent)
    if len(given) < len(new) - 1 or (len(given) < len(new) and ZERO in given):
        raise ProgramError(f"the extent that -1 stands for in {list(new)} cannot be inferred")
    new = tuple(product(old) // product(given) if extent.value == -1 else extent for extent in new)
    g.equate(product(old), product(new), f"{_quoted(old)} holds {{}} elements but {_quoted(new)} holds {{}}")
    if ZERO in old or ZERO in new:
        return g.compute("reshape", new, lambda _: build.const(0, x.dtype))
    return g.compute("reshape", new, lambda i: x[_reshaped(i, new, old)])


def _quoted(shape: Shape) -> str:
    """A shape as part of a message's template."""
    return str(list(shape)).replace("{", "(").replace("}", ")")


def _reshaped(position: Shape, new: Shape, old: Shape) -> Shape:
    """Split both shapes into runs of equal size, so that division is needed only inside a run."""
    old_axes, new_axes = ([axis for axis, n in enumerate(shape) if n is not ONE] for shape in (old, new))
    found = [ZERO] * len(old)

    def match(sources: Sequence[int], targets: Sequence[int]) -> None:
        flat = flat_index([position[axis] for axis in targets], [new[axis] for axis in targets])
        for axis, index in zip(sources, unflatten(flat, [old[axis] for axis in sources]), strict=True):
            found[axis] = index

    # From both ends, since a run in the middle may be equal only by a guard.
    for _ in range(2):
        while run := _first_run([old[axis] for axis in old_axes], [new[axis] for axis in new_axes]):
            match(sorted(old_axes[: run[0]]), sorted(new_axes[: run[1]]))
            del old_axes[: run[0]], new_axes[: run[1]]
        old_axes.reverse()
        new_axes.reverse()
    match(old_axes, new_axes)
    return tuple(found)


def _first_run(old: Sequence[Index], new: Sequence[Index]) -> tuple[int, int] | None:
    """The fewest leading extents of each shape whose products are equal."""
    products = list(itertools.accumulate(new, operator.mul))
    for count, size in enumerate(itertools.accumulate(old, operator.mul), 1):
        if size in products:
            return count, products.index(size) + 1
    return None


def flatten(g: Builder, x: Tensor, axis: int) -> Tensor:
    """A matrix whose rows are the axes before `axis`."""
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return reshape(g, x, [product(x.shape[:axis]), product(x.shape[axis:])])


def squeeze(g: Builder, x: Tensor, axes: Sequence[int] | None) -> Tensor:
    """Drop `axes`, or else every axis whose extent is 1."""
    shape = g.resolve(x.shape)
    if axes is None:
        axes = [axis for axis, extent in enumerate(shape) if extent is ONE]
        for extent in shape:
            if extent is not ONE:
                message = "an extent of 1 would change the rank; name the axes to squeeze, or pin the shape"
                g.require(maximum(extent - 1, 1 - extent) - 1, message)
    axes = axes_of(axes, x.rank)
    for axis in axes:
        g.equate(shape[axis], 1, "cannot squeeze an extent of {}: it must be {}")
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return g.compute(
        "squeeze",
        [shape[axis] for axis in kept],
        lambda i: x[[i[kept.index(axis)] if axis in kept else 0 for axis in range(x.rank)]],
    )


def unsqueeze(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Add axes of extent 1, at these places in the result."""
    rank = x.rank + len(axes)
    added = axes_of(axes, rank)
    kept = [axis for axis in range(rank) if axis not in added]
    shape = [x.shape[kept.index(axis)] if axis in kept else ONE for axis in range(rank)]
    return g.compute("unsqueeze", shape, lambda i: x[[i[axis] for axis in kept]])


def transpose(g: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    """Axis `k` of the result is axis `order[k]` of `x`."""
    if sorted(order) != list(range(x.rank)):
        raise ProgramError(f"{list(order)} is not a permutation of {x.rank} axes")
    shape = [x.shape[axis] for axis in order]
    return g.compute("transpose", shape, lambda i: x[[i[order.index(axis)] for axis in range(x.rank)]])


def narrow(g: Builder, x: Tensor, axis: int, start: IndexLike, extent: IndexLike, step: int = 1) -> Tensor:
    """Part of one axis, which the caller knows to be in range."""
    shape = replaced(x.shape, axis, extent)
    return g.compute("slice", shape, lambda i: x[replaced(i, axis, i[axis] * step + start)])


def strided_slice(g: Builder, x: Tensor, axis: int, start: Index, end: Index, step: int) -> Tensor:
    """`start:end:step` along one axis. Negative bounds count from the end, and both are then clamped."""
    if step == 0:
        raise ProgramError("a slice's step cannot be 0")
    axis = axis_of(axis, x.rank)
    (n,) = g.resolve([x.shape[axis]])

    def from_front(bound: Index) -> Index:
        if bound.value is not None and abs(bound.value) >= _NO_END and n.value is None:
            g.require(abs(bound.value) - 1 - n, "an extent of {} is too long for a slice that ends at {}", n, bound)
            return n if bound.value > 0 else as_index(-1)
        return bound + n * is_positive(-bound)

    # The clamps that are left out matter only when the slice is empty.
    first, last = from_front(start), from_front(end)
    if step > 0:
        first = maximum(first, 0)
        length = minimum(last, n) - first
    else:
        first = clamp(first, 0, n - 1)
        length = first - maximum(last, -1)
    extent = maximum(ceil_div(length, abs(step)), 0)
    return narrow(g, x, axis, first, extent, step if extent.hi > 1 else 1)


def measured_slice(g: Builder, x: Tensor, axis: int, start: Expr, end: Expr, step: int) -> Tensor:
    """`strided_slice` for bounds that come from data."""
    if step == 0:
        raise ProgramError("a slice's step cannot be 0")
    n, back = x.shape[axis], int(step < 0)

    def clamped(bound: Expr, low: int) -> Expr:
        bound = build.cast(bound, DType.INT64)
        bound = build.select(build.apply("lt", bound, 0), add(bound, build.index_value(n)), bound)
        return clip(bound, low, build.index_value(n - back))

    first, last = clamped(start, 0), clamped(end, -back)
    length = sub(first, last) if back else sub(last, first)
    extent = g.measure(build.select(build.apply("lt", 0, length), add(div(sub(length, 1), abs(step)), 1), 0))
    origin, step = g.measure(first), max(min(step, LARGEST_SIZE), -LARGEST_SIZE)
    # These hold by themselves, but a later guard may replace a measured size by another.
    final = origin + (extent - 1) * step
    for margin in (final, n - 1 - origin) if back else (n - 1 - final,):
        g.require(margin * minimum(extent, 1), "a slice leaves an axis of {}", n)
    return narrow(g, x, axis, origin, extent, step if abs(step) < _NO_END else 1)


def split(g: Builder, x: Tensor, axis: int, extents: Sequence[Index]) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    for extent in extents:
        g.require(extent, "cannot split off a piece of extent {}", extent)
    g.equate(sum(extents, ZERO), x.shape[axis], "the pieces add up to {}, but the axis has extent {}")
    starts = itertools.accumulate(extents, initial=ZERO)
    return [narrow(g, x, axis, start, extent) for start, extent in zip(starts, extents, strict=False)]


def tile(g: Builder, x: Tensor, repeats: Sequence[Index]) -> Tensor:
    if len(repeats) != x.rank:
        raise ProgramError(f"{len(repeats)} repeats were given for {x.rank} axes")
    for count in repeats:
        g.require(count, "cannot repeat an axis {} times", count)
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return g.compute("tile", shape, lambda i: x[list(map(operator.mod, i, x.shape))])


def depth_to_space(g: Builder, x: Tensor, block: int, channels_first: bool) -> Tensor:
    """Spread channels over square blocks. `channels_first` says that those of one block are adjacent."""
    check_rank(x, 4, 4)
    g.require(block - 1, "the block size must be positive, not {}", block)
    n, depth, h, w = x.shape
    c = depth // (block * block)
    blocks = reshape(g, x, [n, c, block, block, h, w] if channels_first else [n, block, block, c, h, w])
    moved = transpose(g, blocks, [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2])
    return reshape(g, moved, [n, c, h * block, w * block])


def space_to_depth(g: Builder, x: Tensor, block: int, channels_first: bool) -> Tensor:
    """The inverse of `depth_to_space`."""
    check_rank(x, 4, 4)
    g.require(block - 1, "the block size must be positive, not {}", block)
    n, c, h, w = x.shape
    blocks = reshape(g, x, [n, c, h // block, block, w // block, block])
    moved = transpose(g, blocks, [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4])
    return reshape(g, moved, [n, c * block * block, h // block, w // block])
