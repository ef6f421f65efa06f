"""Combines a total across threads, and leaves the result in all of them."""

from collections.abc import Sequence
from math import isqrt, prod

from einfuse._expr import build
from einfuse._expr.build import TRUE
from einfuse._expr.index import ZERO, Axis, Index, as_index
from einfuse._loops.ir import Barrier, Buffer, Exchange, For, If, Load, Space, Statement, Write
from einfuse._target.gpu import WARP, Gpu
from einfuse._tensor.ir import Reducer

_MOST_IN_ONE_PASS = 16


def all_reduce(
    total: Load, reducer: Reducer, across: Sequence[Axis], threads: Sequence[Axis], gpu: Gpu
) -> list[Statement]:
    """Shuffles do what lies within a warp. The rest goes through shared memory, in one or two serial passes."""
    statements, size = list[Statement](), prod(axis.extent.hi for axis in threads)
    member, count, first, stride = ZERO, 1, ZERO, 1  # a thread's number among those that remain; who writes for it
    shuffles = gpu.has_shuffles and size % WARP == 0 and total.dtype.bytes >= 4
    for axis in threads:
        extent, done = axis.extent.hi, 1
        while axis in across and shuffles and extent % (2 * done) == 0 and WARP % (2 * done * stride) == 0:
            statements.append(Write(total, reducer.combine(total, Exchange(total, done * stride))))
            done *= 2
        if axis in across:
            member, count, first = (
                member + axis.index // done * count,
                count * extent // done,
                first + axis.index % done,
            )
        stride *= extent
    if count == 1:
        return statements
    group, groups = ZERO, 1
    for axis in (axis for axis in threads if axis not in across):
        group, groups = group + axis.index * groups, groups * axis.extent.hi

    def gathered(writers: Index, slots: int, start: Index, terms: int) -> list[Statement]:
        """Threads where `writers` is 0 publish their totals, and each then combines `terms` from `start`."""
        buffer, turn = (
            Buffer("parts", total.dtype, as_index(slots * groups), Space.SHARED),
            Axis("part", as_index(terms)),
        )
        own, other = (
            Load(buffer, at * groups + group, TRUE, None, False) for at in (member % slots, start + turn.index)
        )
        publish = If(build.less(writers, 1), [Write(own, total)])
        collect = For(turn, ZERO, turn.extent, [Write(total, reducer.combine(total, other))], unroll=terms <= WARP)
        return [Barrier(), publish, Barrier(), Write(total, reducer.identity(total.dtype)), collect]

    runs = 1 if count <= _MOST_IN_ONE_PASS else max(n for n in range(1, isqrt(count) + 1) if count % n == 0)
    statements += gathered(first, count, member % runs * (count // runs), count // runs)
    return statements + (gathered(first + member // runs, runs, ZERO, runs) if runs > 1 else [])
