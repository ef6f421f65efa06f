"""Replaces a tensorized loop, and those inside it, with products of tiles."""

import itertools
from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.index import Axis, Index, Var, as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read
from einfuse._loops.ir import PAIR, Statement, WarpProduct
from einfuse._lower.gpu.threads import ThreadValues
from einfuse._lower.storage import Storages
from einfuse._schedule.gpu.placement import Placed
from einfuse._schedule.gpu.tensor_cores import DEPTH, QUAD, operands_of

_Values = dict[Var, Index]


def tile_products(placed: Placed, threads: Sequence[Axis], total: Read, storages: Storages) -> list[Statement]:
    """All threads of a warp take part, so a term that does not count is a zero."""
    operands, lane = operands_of(placed, threads), threads[0]
    group, member = lane.index // QUAD, lane.index % QUAD
    halves = [as_index(first) + 2 * member + PAIR.index for first in (0, DEPTH // 2)]

    def fragment(read: Expr, values: _Values) -> Expr:
        mapper = Mapper(values)
        holds = build.all_of(build.nonneg(mapper.index(claim)) for claim in placed.counts)
        return ThreadValues({}, storages, PAIR).expr(build.when(holds, mapper.expr(read), 0))

    products: list[Statement] = []
    for rows, columns in itertools.product(_pairs(operands.rows), _pairs(operands.columns)):
        a = [fragment(operands.a, row | {operands.depth: k}) for k in halves for row in rows]
        # Column `group` of the tile is held by thread `group // 2` of each quad, as its first or its second.
        column = {axis: at + (columns[1][axis] - at) * (group % 2) for axis, at in columns[0].items()}
        b = [fragment(operands.b, column | {lane: group // 2, operands.depth: k}) for k in halves]
        totals = [ThreadValues(row | each, storages).read(total) for row in rows for each in columns]
        products.append(WarpProduct(tuple(totals), tuple(a), tuple(b)))
    return products


def _pairs(axes: Sequence[Axis]) -> list[tuple[_Values, _Values]]:
    counts = itertools.product(*(map(as_index, range(axis.extent.hi)) for axis in axes))
    values = [_Values(zip(axes, count, strict=True)) for count in counts]
    return list(zip(values[::2], values[1::2], strict=True))
