"""The loop nest that schedule steps transform and lowering reads.

Each axis of a stage has a current span, at first its whole region. A loop cuts the span of its axis into tiles of
`step` and visits them in turn, so tiles need not divide anything: the last one is shorter. An axis's loops run from
coarse to fine, and its last has step 1.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ONE, Index
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Kernel, Param, Store


class Kind(enum.StrEnum):
    SERIAL = "for"
    PARALLEL = "parallel"
    UNROLL = "unroll"
    VECTOR = "vectorize"


@dataclass(frozen=True)
class Loop:
    """`axis` is a position in the stage's `all_axes`. The loop runs at most `trips` times."""

    name: str
    axis: int
    step: Index
    trips: Index
    kind: Kind = Kind.SERIAL

    @property
    def is_expanded(self) -> bool:
        """Whether its iterations become straight-line code."""
        return self.kind in (Kind.UNROLL, Kind.VECTOR)


@dataclass(frozen=True)
class Site:
    """The start of the body of one loop of one stage."""

    stage: str
    loop: str


@dataclass(frozen=True)
class Hint:
    """At each iteration of `loop`, prefetch `tensor` at `address`, an index over the stage's axes."""

    loop: str
    tensor: str
    address: Index


@dataclass(frozen=True)
class Block:
    """A stage with its loops and its place.

    With no `site` it is a root, and a launch of its own. At a site it computes just what is read there, into scratch,
    unless it `follows` the host: then its axis `i` takes the span of the host's axis `follows[i]`, where that is not
    None, and it writes to memory as a root does.
    """

    stage: Stage
    loops: tuple[Loop, ...]
    store: Store | None = None
    site: Site | None = None
    follows: tuple[int | None, ...] | None = None
    hints: tuple[Hint, ...] = ()

    @staticmethod
    def of(stage: Stage, store: Store | None = None) -> Block:
        loops = [Loop(axis.name, place, ONE, axis.extent) for place, axis in enumerate(stage.all_axes)]
        return Block(stage, tuple(loops), store)

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def is_in_scratch(self) -> bool:
        return self.site is not None and self.follows is None

    def position(self, loop: str) -> int:
        for place, candidate in enumerate(self.loops):
            if candidate.name == loop:
                return place
        raise ScheduleError(f"{self.name} has no loop {loop!r}; its loops are {[x.name for x in self.loops]}")

    def reduces(self, loop: Loop) -> bool:
        return loop.axis >= self.stage.rank


@dataclass(frozen=True)
class Nest:
    """A kernel's blocks, each after those that it reads."""

    params: tuple[Param, ...]
    blocks: tuple[Block, ...]

    @staticmethod
    def of(kernel: Kernel) -> Nest:
        return Nest(kernel.params, tuple(Block.of(stage, kernel.stores.get(stage.name)) for stage in kernel.stages))

    @cached_property
    def by_name(self) -> dict[str, Block]:
        return {block.name: block for block in self.blocks}

    def __getitem__(self, stage: str) -> Block:
        if stage not in self.by_name:
            raise ScheduleError(f"there is no stage {stage!r}; the stages are {list(self.by_name)}")
        return self.by_name[stage]

    def replacing(self, stage: str, *blocks: Block) -> Nest:
        """This nest with `blocks` in the place of one."""
        changed = [new for old in self.blocks for new in (blocks if old.name == stage else [old])]
        return replace(self, blocks=tuple(changed))

    def readers(self, name: str) -> list[Block]:
        return [block for block in self.blocks if any(operand.name == name for operand in block.stage.operands)]

    def attached(self, site: Site) -> list[Block]:
        return [block for block in self.blocks if block.site == site]

    def sites_around(self, block: Block) -> Iterator[Site]:
        """The block's site, its host's site, and so on outward."""
        while block.site is not None:
            yield block.site
            block = self[block.site.stage]

    def root_of(self, block: Block) -> Block:
        return block if block.site is None else self.root_of(self[block.site.stage])

    def is_inside(self, block: Block, site: Site) -> bool:
        """Whether `block` is attached at `site`, or anywhere within it."""
        host = self[site.stage]
        return any(
            around.stage == site.stage and host.position(around.loop) >= host.position(site.loop)
            for around in self.sites_around(block)
        )

    def __repr__(self) -> str:
        return "\n".join(line for block in self.blocks if block.site is None for line in self._lines(block, 0))

    def _lines(self, block: Block, depth: int) -> Iterator[str]:
        for loop in block.loops:
            yield f"{'  ' * depth}{loop.kind} {block.name}.{loop.name} in {loop.trips}"
            depth += 1
            for guest in self.attached(Site(block.name, loop.name)):
                yield from self._lines(guest, depth)
        yield f"{'  ' * depth}{block.name} {'+=' if block.stage.reducer else '='} ..."
