"""Evaluates a plan at the shapes of one call: checks them, lays out the arena and shares out the tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from einfuse._base.errors import InputError
from einfuse._base.limits import ALIGNMENT
from einfuse._expr.guard import Guard
from einfuse._expr.index import LARGEST_SIZE, Atom, Binary, Index, Size, Var
from einfuse._runtime import arena
from einfuse._runtime.plan import Plan, Port
from einfuse._runtime.sharing import Chunk, Work, share

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Sized:
    """A plan with numbers for its sizes."""

    sizes: dict[Var, int]
    result_shapes: list[Shape]
    offsets: list[int]
    arena_bytes: int
    scratch_bytes: int
    works: list[Work]
    phases: list[list[list[Chunk]]]
    temporary_bytes: list[int]


class _Values(dict[Index | Atom, int]):
    """Evaluates each index and atom once. Every new shape pays for this, and kernels share most of theirs."""

    def __missing__(self, key: Index | Atom) -> int:
        if isinstance(key, Index):
            value = key.offset
            for monomial, term in key.terms:
                for atom in monomial:
                    term *= self[atom]
                value += term
        else:
            assert isinstance(key, Binary)
            value = key.compute(self[key.a], self[key.b])
        self[key] = value
        return value


def size_plan(plan: Plan, shapes: Sequence[Shape], threads: int, recent: Sized | None = None) -> Sized:
    """What still holds of the `recent` sizing is kept, since a growing cache gives every token a new shape."""
    sizes = checked_sizes(plan.feeds, plan.guards, shapes)
    values = _Values(sizes.items())
    temporary_bytes = [max(values[temporary.bytes], 0) for temporary in plan.temporaries]
    if recent and recent.temporary_bytes == temporary_bytes:
        offsets, arena_bytes = recent.offsets, recent.arena_bytes
    else:
        offsets, arena_bytes = arena.pack(plan.temporaries, temporary_bytes)
    if arena_bytes > LARGEST_SIZE:
        raise InputError(f"these sizes need {arena_bytes:,} bytes of workspace, which no machine has")
    counts, scratch = [], 0
    for number, call in enumerate(plan.calls):
        if (tasks := values[call.tasks]) > 0:
            counts.append((number, call.phase, tasks, values[call.cycles]))
            scratch = max(scratch, values[call.scratch_bytes])
    if recent and _are_alike(counts, recent.works):
        works, phases = recent.works, recent.phases
    else:
        phases = share(works := list(map(Work._make, counts)), threads)
    results = [tuple(map(values.__getitem__, result.shape)) for result in plan.results]
    # The extra line keeps threads' scratch areas out of each other's way.
    return Sized(sizes, results, offsets, arena_bytes, scratch + 2 * ALIGNMENT, works, phases, temporary_bytes)


def _are_alike(counts: Sequence[tuple[int, int, int, int]], works: Sequence[Work]) -> bool:
    """The same tasks, at costs within a quarter."""
    return len(counts) == len(works) and all(
        new == old or (new[:3] == old[:3] and 4 * abs(new[3] - old.cycles) <= old.cycles)
        for new, old in zip(counts, works, strict=True)
    )


def checked_sizes(feeds: Sequence[Port], guards: Sequence[Guard], shapes: Sequence[Shape]) -> dict[Var, int]:
    sizes = bind_sizes(feeds, shapes)
    for guard in guards:
        if guard.nonneg.evaluate(sizes.__getitem__) < 0:
            given = ", ".join(
                f"{feed.name} is {list(shape)}"
                for feed, shape in zip(feeds, shapes, strict=True)
                if feed.name and any(extent.vars & guard.nonneg.vars for extent in feed.shape)
            )
            raise InputError(guard.complaint(sizes.__getitem__) + (given and f" ({given})"))
    return sizes


def bind_sizes(feeds: Sequence[Port], shapes: Sequence[Shape]) -> dict[Var, int]:
    """The value of each size, from the feeds' shapes, which must agree with their declarations and each other."""
    sizes: dict[Var, int] = {}
    binders: dict[Var, str] = {}
    last = None
    for feed, shape in zip(feeds, shapes, strict=True):
        if last == (last := (feed.shape, shape)):  # as the layers of a cache are
            continue
        if len(shape) != len(feed.shape) or any(
            n.value not in (None, m) for n, m in zip(feed.shape, shape, strict=True)
        ):
            raise InputError(f"input {feed.name!r} must be {feed}, but its shape is {list(shape)}")
        for axis, (extent, actual) in enumerate(zip(feed.shape, shape, strict=True)):
            if isinstance(size := extent.atom, Size):
                place = f"axis {axis} of {feed.name!r}"
                binder = binders.setdefault(size, place)
                if sizes.setdefault(size, actual) != actual:
                    raise InputError(f"size {size} is {sizes[size]} in {binder}, but {actual} in {place}")
    return sizes
