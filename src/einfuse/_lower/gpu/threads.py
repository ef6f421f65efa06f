"""One thread's view of a stage: its values, its guards and its innermost loops."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from einfuse._expr import build
from einfuse._expr.build import TRUE, apply
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, recombine
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Lookup, Op, Read
from einfuse._loops.ir import Buffer, For, Lane, Load, Space, Statement
from einfuse._lower.storage import Storage
from einfuse._lower.tiles import guarded
from einfuse._lower.values import Point, Values
from einfuse._schedule.gpu.placement import Placed
from einfuse._tensor.ir import Reducer, flatten, indices_of, row_major_strides

_WIDEST_ACCESS = 16  # bytes, to which every buffer is aligned
_VECTOR_WIDTHS = (2, 4, 8)
Storages = Mapping[str, Storage]


class ThreadValues(Values):
    """An access is a vector if it is contiguous and aligned along the point's lane. Functions are the device's own."""

    def access(self, buffer: Buffer, address: Index, mask: Expr = TRUE) -> Load:
        lane = self.point.lane
        for atom in address.lookups:  # a failed check gives 0, which an empty axis does not have
            assert isinstance(atom, Lookup)
            mask = apply("and", mask, build.less(0, atom.value.indices[0]))
        if lane is None or buffer.space is Space.STACK or lane in mask.vars or address.stride(lane) is not ONE:
            return Load(buffer, address, mask, None, False)
        fits = lane.width * buffer.dtype.bytes <= _WIDEST_ACCESS and (address - lane.index) % lane.width is ZERO
        return Load(buffer, address, mask, lane if fits else None, False)

    def element(self, array: Load) -> Load:
        """An element of `registers`, whose address may name the vector loop."""
        return self.access(array.buffer, self.index(array.indices[0]))

    def place(self, storage: Storage, indices: tuple[Index, ...], whole: bool = False) -> Load:
        return self.access(storage.buffer, super().place(storage, indices, whole).indices[0])

    def read(self, node: Read) -> Expr:
        storage = self.storages[node.source.name]
        address = recombine(storage.address([self.index(index) for index in node.indices]))
        return self.access(storage.buffer, address, self.guard)

    def arithmetic(self, name: str, args: list[Expr]) -> Expr:
        return apply(name, *args)


def combined(reducer: Reducer, total: Expr, term: Expr) -> Expr:
    """OpenCL fuses a product with a sum only if it is told to."""
    if reducer is Reducer.SUM and total.dtype.is_float and isinstance(term, Op) and term.name == "mul":
        return apply("fma", *term.args, total)
    return reducer.combine(total, term)


def registers(name: str, placed: Placed, axes: Sequence[Axis]) -> Load:
    """An array of the thread's own, at the element for this iteration of the loops `axes`."""
    extents = [axis.extent for axis in axes]
    strides = row_major_strides(extents)
    buffer = Buffer(name, placed.block.stage.dtype, strides[0] * extents[0] if axes else ONE, Space.STACK)
    return Load(buffer, flatten(indices_of(axes), strides), TRUE, None, False)


def looped(axes: Sequence[Axis], body: list[Statement]) -> list[Statement]:
    for axis in reversed(axes):
        body = [For(axis, ZERO, axis.extent, body, unroll=True)]
    return body


Leaf = Callable[[ThreadValues], list[Statement]]


def innermost(
    placed: Placed, vector: Axis | None, claims: Iterable[Index], storages: Storages, leaf: Leaf
) -> list[Statement]:
    """`leaf` where the claims hold, in the loops of the stage's virtual threads and in any vector loop."""
    point: dict[Var, Index] = dict(zip(placed.block.stage.all_axes, placed.point, strict=True))
    claims = list(claims)
    if vector is not None and vector.extent.value in _VECTOR_WIDTHS:
        lane = Lane(vector.extent.hi, vector.extent.hi)
        mapper = Mapper({vector: lane.index})
        uniform = [mapper.index(claim) // lane.width if vector in claim.vars else claim for claim in claims]
        if not any(lane in claim.vars for claim in uniform):
            point = {axis: mapper.index(at) for axis, at in point.items()}
            values = ThreadValues(Point({**point, vector: lane.index}, lane), storages)
            body = guarded(build.all_of(map(build.nonneg, uniform)), lambda: looped([lane], leaf(values)))
            return looped(placed.virtual, body)
    body = guarded(build.all_of(map(build.nonneg, claims)), lambda: leaf(ThreadValues(Point(point), storages)))
    return looped([*placed.virtual, *([vector] if vector else [])], body)
