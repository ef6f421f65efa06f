"""New tensors, views, and operators that move elements without changing them."""

import itertools
from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import ONE, Index, as_index, maximum
from einfuse._expr.scalar import Expr
from einfuse._frontends.torch.call import Call, Int, Value, axes, axis, base_of, converts
from einfuse._frontends.torch.memory import axis_order
from einfuse._ops import assembly, generators, subscripts, views
from einfuse._ops.broadcast import expand
from einfuse._ops.builder import is_positive, replaced
from einfuse._tensor.ir import Shape, Tensor, flatten


@converts("zeros new_zeros zeros_like zero ones new_ones ones_like")
@converts("empty new_empty empty_like empty_strided empty_permuted")
def _blank(c: Call, *_: object) -> Tensor:
    return generators.full(c.g, c.shape, c.scalar("ones" in c.name))


@converts("full full_like new_full fill scalar_tensor")
def _full(c: Call, *args: Value) -> Tensor:
    return generators.full(c.g, c.shape, c.scalar(args[-1]))


@converts("arange")
def _arange(c: Call, *args: Value) -> Tensor:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    wide = DType.FLOAT64 if c.dtype.is_float else DType.INT64
    return generators.float_range(c.g, c.scalar(start, wide), c.scalar(step, wide), c.shape[0])


@converts("view _unsafe_view squeeze unsqueeze")
def _reshape(c: Call, x: Tensor, *_: object) -> Tensor:
    y = views.reshape(c.g, x, c.shape)
    c.scope.reshaped[y] = x
    return y


@converts("permute")
def _permute(c: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return views.transpose(c.g, x, axes(dims, x))


@converts("expand")
def _expand(c: Call, x: Tensor, sizes: object, implicit: bool) -> Tensor:
    return x if c.g.resolve(x.shape) == c.shape else expand(c.g, x, c.shape)


def _from_front(c: Call, x: Tensor, dim: int, place: Int | None) -> Index:
    """PyTorch has already cut the slice to size, so a start past the end is never used."""
    index = as_index(place or 0)
    return maximum(index + c.g.resolve(x.shape)[dim] * is_positive(-index), 0)


@converts("slice")
def _slice(c: Call, x: Tensor, dim: int, start: Int | None, end: Int | None, step: Int) -> Tensor:
    dim = axis(dim, x)
    first = _from_front(c, x, dim, start)
    return c.g.compute("slice", c.shape, lambda i: x[replaced(i, dim, first + i[dim] * step)])


@converts("select")
def _select(c: Call, x: Tensor, dim: int, place: Int) -> Tensor:
    dim = axis(dim, x)
    index = _from_front(c, x, dim, place)
    c.g.require(x.shape[dim] - 1 - index, "index {} is out of range", place)
    return c.g.compute("select", c.shape, lambda i: x[(*i[:dim], index, *i[dim:])])


@converts("split split_with_sizes unbind")
def _split(c: Call, x: Tensor, *args: Int) -> list[Tensor]:
    dim = axis(args[-1], x)
    return views.split(c.g, x, dim, [ONE if c.name == "unbind" else shape[dim] for shape in c.shapes])


@converts("slice_scatter")
def _slice_scatter(c: Call, x: Tensor, values: Tensor, dim: int, start: Int | None, end: object, step: Int) -> Tensor:
    dim = axis(dim, x)
    return subscripts.assign_slice(c.g, x, c.tensor(values), dim, _from_front(c, x, dim, start), as_index(step))


@converts("select_scatter")
def _select_scatter(c: Call, x: Tensor, values: Tensor, dim: int, place: Int) -> Tensor:
    return _slice_scatter(c, x, views.unsqueeze(c.g, values, [axis(dim, x)]), dim, place, None, 1)


@converts("diagonal")
def _diagonal(c: Call, x: Tensor, offset: int, *dims: int) -> Tensor:
    starts = dict(zip(axes(dims, x), (max(-offset, 0), max(offset, 0)), strict=True))

    def body(i: Shape) -> Expr:
        rest = iter(i)
        return x[[i[-1] + starts[dim] if dim in starts else next(rest) for dim in range(x.rank)]]

    return c.g.compute("diagonal", c.shape, body)


@converts("diagonal_scatter")
def _diagonal_scatter(c: Call, x: Tensor, values: Tensor, offset: int, *dims: int) -> Tensor:
    row, column = axes(dims, x)

    def body(i: Shape) -> Expr:
        place = [*(j for dim, j in enumerate(i) if dim not in (row, column)), i[row if offset >= 0 else column]]
        return build.when(build.equal(i[column] - i[row], offset), c.tensor(values)[place], x[i])

    return c.g.compute("assign", c.shape, body)


@converts("unfold")
def _unfold(c: Call, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    dim = axis(dim, x)
    return c.g.compute("unfold", c.shape, lambda i: x[replaced(i[:-1], dim, i[dim] * step + i[-1])[: x.rank]])


@converts("as_strided")
def _as_strided(c: Call, _: Tensor, sizes: object, strides: Sequence[Int], offset: Int | None) -> Tensor:
    """The offset counts from the start of a storage, and where an input lies in its own is not known."""
    base = base_of(c.node)
    is_within_reach = c.node.args[0] is base or c.node.args[0] in c.scope.views
    order, is_dense = axis_order(base.meta["val"])
    if not is_dense or not is_within_reach or (offset is not None and base.op != "call_function"):
        raise UnsupportedError("it may read memory around its tensor")
    memory = views.reshape(c.g, views.transpose(c.g, c.scope.value(base), order), [-1])
    first, origin = (c.scope.sizes.index(node.meta["val"].storage_offset()) for node in (c.node, base))
    start, steps = first - origin, list(map(as_index, strides))
    c.g.require(start, "it starts before its tensor")
    c.g.require(memory.size - 1 - start - flatten([n - 1 for n in c.shape], steps), "it reaches past its tensor")
    return c.g.compute("strided", c.shape, lambda i: memory[start + flatten(i, steps)])


@converts("repeat")
def _repeat(c: Call, x: Tensor, repeats: Sequence[Int]) -> Tensor:
    return views.tile(c.g, views.unsqueeze(c.g, x, range(len(repeats) - x.rank)), list(map(as_index, repeats)))


@converts("flip")
def _flip(c: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return subscripts.flip(c.g, x, axes(dims, x) if dims else [])


@converts("cat")
def _cat(c: Call, pieces: Sequence[Tensor], dim: int) -> Tensor:
    """An empty vector may stand beside pieces of any rank."""
    return assembly.concat(c.g, [c.tensor(x) for x in pieces if x.rank == len(c.shape)], dim)


def _widths(x: Tensor, pads: Sequence[Int]) -> list[tuple[Index, Index]]:
    pairs = itertools.zip_longest(pads[::2], pads[1::2], x.shape, fillvalue=0)
    return [(as_index(before), as_index(after)) for before, after, _ in pairs][::-1]


@converts("constant_pad_nd")
def _pad(c: Call, x: Tensor, pads: Sequence[Int], value: Value) -> Tensor:
    return assembly.pad(c.g, x, _widths(x, pads), c.scalar(value))


@converts(" ".join(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def _extend(c: Call, x: Tensor, pads: Sequence[Int]) -> Tensor:
    """Unlike in ONNX, what a negative width removes from one end may still be repeated at the other."""
    widths = _widths(x, pads)
    border: assembly.Border = "reflect" if "reflection" in c.name else "edge"
    y = assembly.extend(c.g, x, [(maximum(a, 0), maximum(b, 0)) for a, b in widths], border)
    return c.g.compute("crop", c.shape, lambda i: y[[j + maximum(-a, 0) for j, (a, _) in zip(i, widths, strict=True)]])


@converts("tril triu")
def _triangle(c: Call, x: Tensor, diagonal: Int) -> Tensor:
    return assembly.triangle(c.g, x, build.index_value(diagonal), c.name == "triu")
