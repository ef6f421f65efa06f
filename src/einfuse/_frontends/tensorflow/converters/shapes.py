"""Constants, sizes, and operators that move elements without changing them."""

import functools

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Index, ceil_div, maximum, minimum, product
from einfuse._frontends.tensorflow.files import array_of
from einfuse._frontends.tensorflow.node import Node, converts
from einfuse._ops import assembly, generators, random, subscripts, views
from einfuse._ops.broadcast import cast, check_broadcasts_to, expand
from einfuse._ops.builder import Builder, axes_of, axis_of, check_rank, clamp, is_positive
from einfuse._ops.scalars import div, number, sub
from einfuse._tensor.ir import Constant, Tensor


@converts("Const")
def _constant(g: Builder, node: Node) -> Tensor:
    return Constant(node.proto.name, array_of(node.get("value")))


@converts("Shape ShapeN")
def _shape(g: Builder, node: Node) -> list[Tensor]:
    return [cast(g, generators.vector(g, x.shape), node.dtype("out_type", DType.INT32)) for x in node.operands]


@converts("Size Rank")
def _size(g: Builder, node: Node) -> Tensor:
    count = node.x.size if node.operator == "Size" else node.x.rank
    return generators.full(g, [], number(count, node.dtype("out_type", DType.INT32)))


@converts("Fill")
def _fill(g: Builder, node: Node) -> Tensor:
    return generators.full(g, node.extents(0), node.scalar(1))


@converts("ZerosLike OnesLike")
def _like(g: Builder, node: Node) -> Tensor:
    return generators.full(g, node.x.shape, build.const(node.operator == "OnesLike", node.x.dtype))


@converts("Range")
def _range(g: Builder, node: Node) -> Tensor:
    if node.x.dtype.is_integer:
        return generators.integer_range(g, node.offsets(0, 1)[0], node.offsets(1, 1)[0], node.number(2), node.x.dtype)
    start, end, step = (node.entries(place, 1)[0] for place in range(3))
    return generators.float_range(g, start, step, node.values.count(build.apply("ceil", div(sub(end, start), step))))


@converts("RandomUniform RandomStandardNormal")
def _random(g: Builder, node: Node) -> Tensor:
    """Seeds make the numbers repeatable, though not the same as TensorFlow's."""
    draw = random.uniform if node.operator == "RandomUniform" else random.normal
    seed = node.get("seed", 0) << 32 ^ node.get("seed2", 0)
    return draw(g, node.extents(0), node.dtype("dtype", DType.FLOAT32), 0, 1, seed or None)


@converts("Reshape")
def _reshape(g: Builder, node: Node) -> Tensor:
    entries = [build.cast(entry, DType.INT64) for entry in node.entries(1)]
    return views.reshape(g, node.x, node.values.reshaped(node.x.size, entries))


@converts("Squeeze")
def _squeeze(g: Builder, node: Node) -> Tensor:
    return views.squeeze(g, node.x, node.get("squeeze_dims", None) or None)


@converts("ExpandDims")
def _expand_dims(g: Builder, node: Node) -> Tensor:
    return views.unsqueeze(g, node.x, [node.number(1)])


@converts("Transpose")
def _transpose(g: Builder, node: Node) -> Tensor:
    return views.transpose(g, node.x, axes_of(node.numbers(1), node.x.rank))


@converts("BroadcastTo")
def _broadcast(g: Builder, node: Node) -> Tensor:
    check_broadcasts_to(g, node.x.shape, node.extents(1))
    return expand(g, node.x, node.extents(1))


@converts("Tile")
def _tile(g: Builder, node: Node) -> Tensor:
    return views.tile(g, node.x, node.extents(1))


@converts("ReverseV2")
def _reverse(g: Builder, node: Node) -> Tensor:
    return subscripts.flip(g, node.x, axes_of(node.numbers(1), node.x.rank))


@converts("Concat ConcatV2")
def _concat(g: Builder, node: Node) -> Tensor:
    if node.operator == "Concat":
        return assembly.concat(g, node.operands[1:], node.number(0))
    return assembly.concat(g, node.operands[:-1], node.number(-1))


@converts("Pack")
def _pack(g: Builder, node: Node) -> Tensor:
    axis = node.get("axis", 0)
    return assembly.concat(g, [views.unsqueeze(g, item, [axis]) for item in node.operands], axis)


@converts("Unpack")
def _unpack(g: Builder, node: Node) -> list[Tensor]:
    axis = node.get("axis", 0)
    return [views.squeeze(g, piece, [axis]) for piece in views.split(g, node.x, axis, [ONE] * node.get("num"))]


@converts("Split")
def _split(g: Builder, node: Node) -> list[Tensor]:
    x, count = node.input(1), node.get("num_split")
    axis = axis_of(node.number(0), x.rank)
    return views.split(g, x, axis, [x.shape[axis] // count] * count)


@converts("SplitV")
def _split_unevenly(g: Builder, node: Node) -> list[Tensor]:
    entries, axis = [build.cast(entry, DType.INT64) for entry in node.entries(1)], axis_of(node.number(2), node.x.rank)
    rest = functools.reduce(sub, entries, build.index_value(node.x.shape[axis] - 1))
    return views.split(g, node.x, axis, [node.values.extent_or(entry, rest) for entry in entries])


@converts("Slice")
def _slice(g: Builder, node: Node) -> Tensor:
    x = node.x
    for axis, (start, entry) in enumerate(zip(node.extents(1, x.rank), node.entries(2, x.rank), strict=True)):
        size = node.values.extent_or(entry, build.index_value(x.shape[axis] - start))
        for room in (start, size, x.shape[axis] - start - size):
            g.require(room, "cannot take {} elements from {} on in an axis of {}", size, start, x.shape[axis])
        x = views.narrow(g, x, axis, start, size)
    return x


@converts("StridedSlice")
def _strided_slice(g: Builder, node: Node) -> Tensor:
    """Each entry is one subscript of NumPy's, and bit `k` of each mask says what kind entry `k` is."""
    x, steps, axis = node.x, node.numbers(3), 0
    starts, ends = node.offsets(1, len(steps)), node.offsets(2, len(steps))

    def has(mask: str, entry: int) -> bool:
        return bool(node.get(f"{mask}_mask", 0) >> entry & 1)

    for entry, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        if has("ellipsis", entry):
            axis = max(axis, x.rank - sum(not has("new_axis", later) for later in range(entry + 1, len(steps))))
        elif has("new_axis", entry):
            x, axis = views.unsqueeze(g, x, [axis]), axis + 1
        elif has("shrink_axis", entry):
            (n,) = g.resolve([x.shape[axis_of(axis, x.rank)]])
            for room in (start + n, n - 1 - start):
                g.require(room, "index {} is out of range for an axis of {}", start, n)
            x = views.squeeze(g, views.narrow(g, x, axis, start + n * is_positive(-start), 1), [axis])
        else:
            bounds = None if has("begin", entry) else start, None if has("end", entry) else end
            x, axis = _python_slice(g, x, axis_of(axis, x.rank), *bounds, step), axis + 1
    return x


def _python_slice(g: Builder, x: Tensor, axis: int, start: Index | None, end: Index | None, step: int) -> Tensor:
    if step == 0:
        raise ProgramError("a slice's step cannot be 0")
    (n,) = g.resolve([x.shape[axis]])
    low, high = (ZERO, n) if step > 0 else (-ONE, n - 1)
    first, last = (
        default if bound is None else clamp(bound + n * is_positive(-bound), low, high)
        for bound, default in zip((start, end), (low, high) if step > 0 else (high, low), strict=True)
    )
    extent = maximum(ceil_div(last - first if step > 0 else first - last, abs(step)), 0)
    return x if extent is n and step == 1 else views.narrow(g, x, axis, first, extent, step)


def _widths(node: Node, place: int, count: int) -> list[tuple[Index, Index]]:
    pads = node.extents(place, 2 * count)
    return list(zip(pads[::2], pads[1::2], strict=True))


@converts("Pad PadV2")
def _pad(g: Builder, node: Node) -> Tensor:
    fill = node.scalar(2) if node.operator == "PadV2" else build.const(0, node.x.dtype)
    return assembly.pad(g, node.x, _widths(node, 1, node.x.rank), fill)


@converts("MirrorPad")
def _mirror_pad(g: Builder, node: Node) -> Tensor:
    x, widths = node.x, _widths(node, 1, node.x.rank)
    if node.choice("mode", {"REFLECT": True, "SYMMETRIC": False}):
        return assembly.extend(g, x, widths, "reflect")

    def source(place: Index, n: Index, width: tuple[Index, Index]) -> Index:
        g.require(n - maximum(*width), "cannot mirror {} elements of {}", maximum(*width), n)
        return minimum(maximum(place - width[0], width[0] - 1 - place), 2 * n - 1 + width[0] - place)

    shape = [n + before + after for n, (before, after) in zip(x.shape, widths, strict=True)]
    return g.compute("pad", shape, lambda i: x[list(map(source, i, x.shape, widths))])


@converts("SpaceToBatchND")
def _space_to_batch(g: Builder, node: Node) -> Tensor:
    blocks = node.extents(1)
    count = len(blocks)
    check_rank(node.x, count + 1)
    widths = [(ZERO, ZERO), *_widths(node, 2, count), *[(ZERO, ZERO)] * (node.x.rank - count - 1)]
    x = assembly.pad(g, node.x, widths, build.const(0, node.x.dtype))
    rows, rest = [n // block for n, block in zip(x.shape[1:], blocks, strict=False)], x.shape[count + 1 :]
    x = views.reshape(g, x, [x.shape[0], *(n for pair in zip(rows, blocks, strict=True) for n in pair), *rest])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)]
    return views.reshape(g, views.transpose(g, x, order), [x.shape[0] * product(blocks), *rows, *rest])


@converts("BatchToSpaceND")
def _batch_to_space(g: Builder, node: Node) -> Tensor:
    x, blocks = node.x, node.extents(1)
    count, batch = len(blocks), x.shape[0] // product(blocks)
    check_rank(x, count + 1)
    apart = views.reshape(g, x, [*blocks, batch, *x.shape[1:]])
    order = [count, *(axis for k in range(count) for axis in (count + 1 + k, k)), *range(2 * count + 1, apart.rank)]
    rows = [n * block for n, block in zip(x.shape[1:], blocks, strict=False)]
    y = views.reshape(g, views.transpose(g, apart, order), [batch, *rows, *x.shape[count + 1 :]])
    crops = [(-before, -after) for before, after in _widths(node, 2, count)]
    return assembly.pad(g, y, [(ZERO, ZERO), *crops, *[(ZERO, ZERO)] * (y.rank - count - 1)], build.const(0, y.dtype))


@converts("MatrixBandPart")
def _band(g: Builder, node: Node) -> Tensor:
    x = node.x
    for place, is_upper in ((1, True), (2, False)):
        if (width := node.number(place)) >= 0:
            x = assembly.triangle(g, x, build.index_value(-width if is_upper else width), is_upper)
    return x
