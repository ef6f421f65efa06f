"""Constants, sizes, and operators that move elements without changing them."""

from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import ZERO, ceil_div, minimum
from einfuse._expr.scalar import Const, Expr
from einfuse._frontends.onnx.files import dtype_of
from einfuse._frontends.onnx.kinds import constant, held, like
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import assembly, generators, views
from einfuse._ops.broadcast import cast, expand
from einfuse._ops.builder import Builder, axes_of, axis_of, check_rank
from einfuse._ops.scalars import add, div, sign, sub
from einfuse._tensor.ir import Tensor

_BORDERS: dict[str, assembly.Border | None] = {"constant": None, "edge": "edge", "reflect": "reflect", "wrap": "wrap"}


@converts("Constant")
def _constant(g: Builder, node: Node) -> Tensor:
    if len(node.attributes) != 1:
        raise ProgramError("it must have exactly one attribute")
    (name,) = node.attributes
    dtype = np.float32 if name.startswith("value_float") else np.int64 if name.startswith("value_int") else None
    return constant("constant", np.asarray(node[name], object if name.startswith("value_string") else dtype))


@converts("ConstantOfShape")
def _constant_of_shape(g: Builder, node: Node) -> Tensor:
    value = constant("value", np.zeros(1, np.float32) if node["value"] is None else node["value"].reshape(-1))
    g.equate(value.size, 1, "the value has {} elements instead of {}")
    return like(generators.full(g, node.extents(0), held(value)[0]), value)


@converts("EyeLike")
def _eye_like(g: Builder, node: Node) -> Tensor:
    check_rank(node.x, 2, 2)
    rows, columns = node.x.shape
    return generators.eye(g, rows, columns, node["k"], dtype_of(node["dtype"]) if node["dtype"] else node.x.dtype)


@converts("Range")
def _range(g: Builder, node: Node) -> Tensor:
    dtype = node.x.dtype
    start, end, step = (
        build.cast(node.entry(x), dtype.accumulator if dtype.is_float else DType.INT64) for x in range(3)
    )
    g.insist(build.apply("ne", step, 0), "a range's step cannot be 0")
    if dtype.is_float:
        count = build.apply("ceil", div(sub(end, start), step))
    else:
        first, last = map(node.values.known, (start, end))
        if first and last and isinstance(step, Const):
            return generators.integer_range(g, first, last, int(step.value), dtype)
        count = div(add(sub(end, start), sub(step, sign(step))), step)
    return cast(g, generators.float_range(g, start, step, node.values.count(count)), dtype)


@converts("Shape")
def _shape(g: Builder, node: Node) -> Tensor:
    return generators.vector(g, node.x.shape[node["start"] : node["end"]])


@converts("Size")
def _size(g: Builder, node: Node) -> Tensor:
    return generators.full(g, [], build.index_value(node.x.size))


@converts("Reshape")
def _reshape(g: Builder, node: Node) -> Tensor:
    entries = node.entries(1)
    if not node["allowzero"] and None in map(node.values.known, entries):
        for axis, (entry, old) in enumerate(zip(entries, node.x.shape, strict=False)):
            if entry.sources or node.values.known(entry) is ZERO:
                entries[axis] = build.select(build.apply("eq", entry, 0), build.index_value(old), entry)
    shape = node.values.reshaped(node.x.size, entries)
    if not node["allowzero"]:
        if ZERO in shape[node.x.rank :]:
            raise ProgramError(f"a 0 in {shape} has no extent of {list(node.x.shape)} to copy")
        for axis, (wanted, old) in enumerate(zip(shape, g.resolve(node.x.shape), strict=False)):
            if wanted is ZERO:
                shape[axis] = old
            elif wanted.value is None:
                message = f"extent {axis} of the new shape is 0, which here would copy the input's {{}}; pin the shapes"
                g.require(minimum(wanted, 1) - minimum(old, 1), message, old)
    return views.reshape(g, node.x, shape)


@converts("Flatten")
def _flatten(g: Builder, node: Node) -> Tensor:
    return views.flatten(g, node.x, node["axis"])


@converts("Squeeze", static=(1,))
def _squeeze(g: Builder, node: Node) -> Tensor:
    """Empty `axes` count as none, as in ONNX Runtime."""
    return views.squeeze(g, node.x, node.integers("axes", 1) or None)


@converts("Unsqueeze", static=(1,))
def _unsqueeze(g: Builder, node: Node) -> Tensor:
    return views.unsqueeze(g, node.x, node.integers("axes", 1) or [])


@converts("Transpose")
def _transpose(g: Builder, node: Node) -> Tensor:
    return views.transpose(g, node.x, node["perm"] or range(node.x.rank)[::-1])


@converts("Expand")
def _expand(g: Builder, node: Node) -> Tensor:
    return expand(g, node.x, node.extents(1))


@converts("Tile")
def _tile(g: Builder, node: Node) -> Tensor:
    return views.tile(g, node.x, node.extents(1))


def _entries(node: Node, name: str, place: int) -> list[Expr]:
    """An attribute in old opsets, and an input in new ones."""
    return list(map(build.index_value, node[name] or [])) if node.optional(place) is None else node.entries(place)


@converts("Slice", static=(3, 4))
def _slice(g: Builder, node: Node) -> Tensor:
    x, starts, ends = node.x, _entries(node, "starts", 1), _entries(node, "ends", 2)
    axes = axes_of(node.integers("axes", 3) or range(len(starts)), x.rank)
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ProgramError("starts, ends, axes and steps must have one length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first, last = node.values.known(start), node.values.known(end)
        if first and last:
            x = views.strided_slice(g, x, axis, first, last, step)
        else:
            x = views.measured_slice(g, x, axis, start, end, step)
    return x


@converts("Split")
def _split(g: Builder, node: Node) -> Sequence[Tensor]:
    axis, count = axis_of(node["axis"], node.x.rank), node.outputs
    extents = list(map(node.values.extent, _entries(node, "split", 1)))
    if not extents:
        whole = node.x.shape[axis]
        piece = ceil_div(whole, count) if node.version >= 18 else whole // count
        extents = [piece] * (count - 1) + [whole - piece * (count - 1) if node.version >= 18 else piece]
    if len(extents) != count or node["num_outputs"] not in (None, count):
        raise ProgramError(f"it has {count} outputs, but asks for {node['num_outputs'] or len(extents)} pieces")
    return views.split(g, node.x, axis, extents)


@converts("Concat")
def _concat(g: Builder, node: Node) -> Tensor:
    return assembly.concat(g, node.operands, node["axis"])


@converts("Pad", static=(3,))
def _pad(g: Builder, node: Node) -> Tensor:
    x, pads, given = node.x, list(map(node.values.offset, _entries(node, "pads", 1))), node.integers("axes", 3)
    axes = axes_of(range(x.rank) if given is None else given, x.rank)
    if len(pads) != 2 * len(axes):
        raise ProgramError(f"{len(pads)} pads were given for {len(axes)} axes")
    widths = [(ZERO, ZERO)] * x.rank
    for place, axis in enumerate(axes):
        widths[axis] = pads[place], pads[len(axes) + place]
    if border := node.choice("mode", _BORDERS):
        return assembly.extend(g, x, widths, border)
    value = node.optional(2)
    has_value = value is not None and value.size is not ZERO
    return assembly.pad(g, x, widths, node.scalar(2) if has_value else build.const(node["value"] or 0, x.dtype))


@converts("Trilu")
def _trilu(g: Builder, node: Node) -> Tensor:
    diagonal = build.index_value(0) if node.optional(1) is None else node.scalar(1)
    return assembly.triangle(g, node.x, diagonal, bool(node["upper"]))


@converts("DepthToSpace", "SpaceToDepth")
def _blocks(g: Builder, node: Node) -> Tensor:
    move = views.depth_to_space if node.operator == "DepthToSpace" else views.space_to_depth
    return move(g, node.x, node["blocksize"], node.choice("mode", {None: False, "DCR": False, "CRD": True}))
