"""Places temporaries in one arena, so that those whose lives overlap do not."""

from collections import defaultdict
from collections.abc import Sequence

from einfuse._base.limits import ALIGNMENT
from einfuse._runtime.plan import Temporary


def pack(temporaries: Sequence[Temporary], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each temporary's offset, and the arena's size. The largest go first, each into the lowest gap that holds it."""
    offsets, total = [0] * len(sizes), 0
    placed: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        life = range(temporaries[place].first, temporaries[place].last + 1)
        size, offset = -(-sizes[place] // ALIGNMENT) * ALIGNMENT, 0
        for start, end in sorted({extent for phase in life for extent in placed[phase]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for phase in life:
            placed[phase].append((offset, offset + size))
        offsets[place], total = offset, max(total, offset + size)
    return offsets, total
