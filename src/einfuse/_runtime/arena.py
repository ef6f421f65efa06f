"""Places temporaries in one arena, so that those whose lives overlap do not."""

from collections.abc import Sequence

from einfuse._base.limits import ALIGNMENT
from einfuse._runtime.plan import Temporary


def pack(temporaries: Sequence[Temporary], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each temporary's offset, and the arena's size. The largest go first, each into the lowest gap that holds it."""
    offsets, total = [0] * len(sizes), 0
    placed: list[list[tuple[int, int]]] = [[] for _ in range(1 + max((x.last for x in temporaries), default=0))]
    for place in sorted(filter(sizes.__getitem__, range(len(sizes))), key=sizes.__getitem__, reverse=True):
        life = placed[temporaries[place].first : temporaries[place].last + 1]
        size, offset = -(-sizes[place] // ALIGNMENT) * ALIGNMENT, 0
        for start, end in sorted(set().union(*life)):
            if offset + size <= start:
                break
            if end > offset:
                offset = end
        extent = offset, offset + size
        for phase in life:
            phase.append(extent)
        offsets[place], total = offset, max(total, offset + size)
    return offsets, total
