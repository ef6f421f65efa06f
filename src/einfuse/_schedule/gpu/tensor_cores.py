"""Checks that a tensorized stage spreads its accumulators over a warp as tensor cores do."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from einfuse._base.dtypes import DType
from einfuse._base.errors import ScheduleError
from einfuse._expr.index import Axis, as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read
from einfuse._schedule.gpu.placement import Placed
from einfuse._schedule.nest import Kind
from einfuse._target.gpu import WARP
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.ir import Stage

DEPTH = 16
QUAD = 4  # threads that hold one row between them


@dataclass(frozen=True)
class Operands:
    """The two reads at the stage's point. `rows` and `columns` are the loops of a thread that each depends on."""

    a: Expr
    b: Expr
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: Axis


def half_factors(stage: Stage) -> list[Read]:
    """The two reads, if the stage adds up products of halves of one type in float32; else none."""
    reads = found.operands if (found := contraction_of(stage)) and stage.dtype is DType.FLOAT32 else ()
    return list(reads) if reads and reads[0].dtype is reads[1].dtype and reads[0].dtype.is_half else []


def operands_of(placed: Placed, threads: Sequence[Axis]) -> Operands:
    stage = placed.block.stage

    def refuse(reason: str) -> ScheduleError:
        return ScheduleError(f"{stage.name} cannot be tensorized: {reason}")

    if not (factors := half_factors(stage)) or any(index.lookups for read in factors for index in read.indices):
        raise refuse("it must add up products of two float16 or two bfloat16 elements, in float32")
    place = next((at for at, level in enumerate(placed.levels) if level.name == placed.block.tensorized), None)
    depth, inner = (None, ()) if place is None else (placed.levels[place].var, placed.levels[place:])
    if (
        depth is None
        or depth.extent.value != DEPTH
        or any(x.guests for x in inner)
        or any(x.reduces for x in inner[1:])
    ):
        raise refuse(f"its loop must be the innermost that reduces, run {DEPTH} times, and hold no other stage")
    if not threads or threads[0].extent.value != WARP or placed.across:
        raise refuse(f"threadIdx.x must have {WARP} threads, and none may share the reduction")
    mapper = Mapper(dict(zip(stage.all_axes, placed.point, strict=True)))
    own = [*placed.virtual, *(x.var for x in inner[1:] if x.var and x.kind is not Kind.VIRTUAL_THREAD)]
    first, second = map(mapper.expr, factors)
    for a, b in ((first, second), (second, first)):
        seen_a, seen_b = ([Mapper({threads[0]: as_index(lane)}).expr(x) for lane in range(WARP)] for x in (a, b))
        if all(seen_a[n] is seen_a[n - n % QUAD] and seen_b[n] is seen_b[n % QUAD] for n in range(WARP)):
            rows, columns = tuple(x for x in own if x in a.vars), tuple(x for x in own if x not in a.vars)
            if not b.vars.isdisjoint(rows) or any(prod(x.extent.hi for x in part) % 2 for part in (rows, columns)):
                raise refuse("each thread must hold an even number of rows by an even number of columns")
            return Operands(a, b, rows, columns, depth)
    raise refuse(f"a thread's rows must depend on threadIdx.x // {QUAD}, and its columns on threadIdx.x % {QUAD}")
