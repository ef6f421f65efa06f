"""Sizes as Python sees them, for errors, reports and GPUs. The driver is what evaluates a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einfuse._base.errors import InputError, MayBroadcast
from einfuse._expr.index import Size, Var
from einfuse._runtime.driver import row, view
from einfuse._runtime.native import records, sharing
from einfuse._runtime.plan import Plan, Port

Shape = tuple[int, ...]


class Work(NamedTuple):
    """One call at known sizes."""

    call: int
    phase: int
    tasks: int
    cycles: int
    share: records.Share

    def chunks(self, thread: int, threads: int) -> Iterator[range]:
        """The tasks that a thread runs, unless an idle one takes them first."""
        first, end = (sharing.first_task(self.share, x, threads) for x in (thread, thread + 1))
        for chunk in range(sharing.MOST_CHUNKS):
            if first < end:
                yield range(first, first := sharing.chunk_end(self.share, first, end, chunk))


@dataclass(frozen=True)
class Sized:
    """A plan with numbers for its sizes. `works` are in the order of their phases."""

    sizes: dict[Var, int]
    result_shapes: list[Shape]
    offsets: list[int]
    temporary_bytes: list[int]
    arena_bytes: int
    threads: int
    works: list[Work]

    @staticmethod
    def read(plan: Plan, address: int) -> "Sized":
        """From the driver's `records.LaunchState`."""
        launch, count, works = view(records.LaunchState, address), len(plan.temporaries), []
        sizes: dict[Var, int] = dict(zip(plan.sizes, row(launch.values, len(plan.sizes)), strict=True))
        for share in (view(records.Share, launch.shares, place) for place in range(launch.share_count)):
            call = view(records.Call, share.call)
            works.append(Work(call.number, call.phase, share.tasks, share.cycles, type(share).from_buffer_copy(share)))
        shapes = [tuple(max(extent.evaluate(sizes.__getitem__), 0) for extent in port.shape) for port in plan.results]
        offsets, lengths = list(row(launch.offsets, count)), list(row(launch.lengths, count))
        return Sized(sizes, shapes, offsets, lengths, launch.arena_bytes, launch.threads, works)


def bind_sizes(feeds: Sequence[Port], shapes: Sequence[Shape]) -> dict[Var, int]:
    """The value of each size, from the feeds' shapes, which must agree with their declarations and each other."""
    sizes: dict[Var, int] = {}
    binders: dict[Var, str] = {}
    for feed, shape in zip(feeds, shapes, strict=True):
        if len(shape) != len(feed.shape) or any(
            n.value not in (None, m) for n, m in zip(feed.shape, shape, strict=True)
        ):
            raise InputError(f"input {feed.name!r} must be {feed}, but its shape is {list(shape)}")
        for axis, (extent, actual) in enumerate(zip(feed.shape, shape, strict=True)):
            if isinstance(size := extent.atom, Size):
                place = f"axis {axis} of {feed.name!r}"
                binder = binders.setdefault(size, place)
                if sizes.setdefault(size, actual) != actual:
                    kind = MayBroadcast if 1 in (sizes[size], actual) else InputError
                    raise kind(f"size {size} is {sizes[size]} in {binder}, but {actual} in {place}")
    return sizes
