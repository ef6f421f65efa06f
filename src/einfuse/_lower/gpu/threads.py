"""One thread's view of a stage: its values, its guards and its innermost loops."""

from collections.abc import Callable, Iterable, Sequence

from einfuse._expr import build
from einfuse._expr.build import apply
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, product, recombine
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Lookup, Read
from einfuse._loops.ir import Buffer, For, Lane, Load, Space, Statement, Write, guarded
from einfuse._lower.storage import Storage, Storages
from einfuse._lower.values import Values
from einfuse._schedule.gpu.placement import Placed
from einfuse._tensor.ir import flatten, indices_of, make_axes, row_major_strides

_WIDEST_ACCESS = 16  # bytes, to which every buffer is aligned
_VECTOR_WIDTHS = (2, 4, 8)


class ThreadValues(Values):
    """An access is a vector if it is contiguous and aligned along the lane."""

    def read(self, node: Read) -> Load:
        storage, lane = self.storages[node.source.name], self.lane
        buffer, address, mask = storage.buffer, recombine(self.index(storage.address(node.indices))), self.guard
        for atom in address.lookups:  # a failed check gives 0, which an empty axis does not have
            assert isinstance(atom, Lookup)
            mask = apply("and", mask, build.less(0, atom.value.indices[0]))
        if lane is None or buffer.space is Space.STACK or lane in mask.vars or address.stride(lane) is not ONE:
            return Load(buffer, address, mask, None, False)
        fits = lane.width * buffer.dtype.bytes <= _WIDEST_ACCESS and (address - lane.index) % lane.width is ZERO
        return Load(buffer, address, mask, lane if fits else None, False)

    def assign(self, place: Read, value: Expr) -> list[Statement]:
        return [Write(self.read(place), self.expr(value))]


def private(name: str, placed: Placed, axes: Sequence[Axis], space: Space = Space.STACK) -> Storage:
    """An array of the thread's own. Its one element is that for this iteration of the loops `axes`."""
    extents = [axis.extent for axis in axes]
    buffer = Buffer(name, placed.block.stage.dtype, product(extents), space)
    return Storage(buffer, make_axes([1], "only"), flatten(indices_of(axes), row_major_strides(extents)))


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
            values = ThreadValues({**point, vector: lane.index}, storages, lane)
            body = guarded(build.all_of(map(build.nonneg, uniform)), lambda: looped([lane], leaf(values)))
            return looped(placed.virtual, body)
    body = guarded(build.all_of(map(build.nonneg, claims)), lambda: leaf(ThreadValues(point, storages)))
    return looped([*placed.virtual, *([vector] if vector else [])], body)
