"""Places a plan's temporaries in one arena, so that those whose lives overlap do not."""

from einfuse._runtime.native.language import native
from einfuse._runtime.native.records import LaunchState, Plan


@native
def pack(plan: Plan, launch: LaunchState) -> int:
    """The largest go first, each into the lowest gap that holds it. Leaves `order` from the lowest to the highest."""
    lengths, offsets, order, total = launch.lengths, launch.offsets, launch.order, 0
    for place in range(plan.temporary_count):
        order[place] = place
    for placed in range(plan.temporary_count):
        best = placed
        for rank in range(placed + 1, plan.temporary_count):
            length, longest = lengths[order[rank]], lengths[order[best]]
            if length > longest or (length == longest and order[rank] < order[best]):
                best = rank
        this = order[best]
        order[best] = order[placed]
        offsets[this] = _lowest_gap(plan, launch, this, placed) if lengths[this] else 0
        rank = placed
        while rank and lengths[this] and offsets[order[rank - 1]] > offsets[this]:
            order[rank] = order[rank - 1]
            rank -= 1
        order[rank], total = this, max(total, offsets[this] + lengths[this])
    return total


@native
def _lowest_gap(plan: Plan, launch: LaunchState, this: int, placed: int) -> int:
    first, last, offset = plan.temporaries[this].first, plan.temporaries[this].last, 0
    for rank in range(placed):
        other = launch.order[rank]
        if plan.temporaries[other].first <= last and first <= plan.temporaries[other].last:
            if offset + launch.lengths[this] <= launch.offsets[other]:
                break
            offset = max(offset, launch.offsets[other] + launch.lengths[other])
    return offset


@native
def settle(plan: Plan, launch: LaunchState) -> int:
    """Far quicker than `pack`, for other lengths: in the same order, each rests on those below it in its lifetime."""
    tops, total = launch.tops, 0
    for phase in range(plan.phase_count):
        tops[phase] = 0
    for rank in range(plan.temporary_count):
        this, offset = launch.order[rank], 0
        if length := launch.lengths[this]:
            temporary = plan.temporaries[this]
            for phase in range(temporary.first, temporary.last + 1):
                offset = max(offset, tops[phase])
            for phase in range(temporary.first, temporary.last + 1):
                tops[phase] = offset + length
        launch.offsets[this], total = offset, max(total, offset + length)
    return total
