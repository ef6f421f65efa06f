"""The loop nest that schedule steps transform and lowering reads.

Each axis of a stage has a current span, at first its whole region. A loop cuts the span of its axis into tiles of
`step` and visits them in turn, so tiles need not divide anything: the last one is shorter. An axis's loops run from
coarse to fine, and its last has step 1.

Fusing neighbouring loops changes no order, so it only changes the names by which later steps see them: the `visible`
loops. `realize` turns what was said of those into marks on the loops that run.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ONE, Index
from einfuse._target.units import Accumulators, Unit
from einfuse._tensor.contraction import epilogue_of
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Kernel, Param, Store


class Kind(enum.StrEnum):
    SERIAL = "for"
    PARALLEL = "parallel"
    UNROLL = "unroll"
    VECTOR = "vectorize"
    BLOCK_X, BLOCK_Y, BLOCK_Z = "blockIdx.x", "blockIdx.y", "blockIdx.z"
    THREAD_X, THREAD_Y, THREAD_Z = "threadIdx.x", "threadIdx.y", "threadIdx.z"
    VIRTUAL_THREAD = "vthread"

    @property
    def is_bound(self) -> bool:
        """Whether it maps the loop to a GPU's blocks or threads."""
        return self not in (Kind.SERIAL, Kind.PARALLEL, Kind.UNROLL, Kind.VECTOR)

    @property
    def is_thread(self) -> bool:
        return self in (Kind.THREAD_X, Kind.THREAD_Y, Kind.THREAD_Z)

    @property
    def is_block(self) -> bool:
        return self in (Kind.BLOCK_X, Kind.BLOCK_Y, Kind.BLOCK_Z)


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
class Fusion:
    """The neighbouring loops `members`, counted through as one, and the `pieces` into which that count is split."""

    members: tuple[str, ...]
    pieces: tuple[Loop, ...]


@dataclass(frozen=True)
class Alignment:
    """The stride of `axis` is padded to `offset` modulo `factor`."""

    axis: int
    factor: int
    offset: int


@dataclass(frozen=True)
class Block:
    """A stage with its loops and its place.

    With no `site` it is a root, and a launch of its own. At a site it computes just what is read there, into scratch,
    unless it `follows` the host: then its axis `i` takes the span of the host's axis `follows[i]`, where that is not
    None, and it writes to memory as a root does. `unrolling` has a loop, and the most steps of an inner nest within it
    that are unrolled unasked. On a GPU, `scope` says who shares its scratch, which may be `doubled`. The loop
    `tensorized` runs on a matrix `unit`, which is chosen when the nest is made runnable.
    """

    stage: Stage
    loops: tuple[Loop, ...]
    store: Store | None = None
    site: Site | None = None
    follows: tuple[int | None, ...] | None = None
    hints: tuple[Hint, ...] = ()
    fusions: tuple[Fusion, ...] = ()
    unrolling: tuple[str, int] | None = None
    alignments: tuple[Alignment, ...] = ()
    scope: str = "local"
    doubled: bool = False
    tensorized: str | None = None
    unit: Unit | None = None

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

    @property
    def uses_tiles(self) -> bool:
        return self.unit is not None and self.unit.accumulators is Accumulators.TILES

    def position(self, loop: str) -> int:
        for place, candidate in enumerate(self.loops):
            if candidate.name == loop:
                return place
        raise ScheduleError(f"{self.name} has no loop {loop!r}; its loops are {[x.name for x in self.loops]}")

    def reduces(self, loop: Loop) -> bool:
        return loop.axis >= self.stage.rank

    @property
    def visible(self) -> tuple[Loop, ...]:
        """The loops that steps name: those that run, with the pieces of each fusion in place of its members."""
        if not self.fusions:
            return self.loops
        shown = {name: () if at else f.pieces for f in self.fusions for at, name in enumerate(f.members)}
        return tuple(piece for loop in self.loops for piece in shown.get(loop.name, (loop,)))

    def find(self, loop: str) -> Loop:
        for candidate in self.visible:
            if candidate.name == loop:
                return candidate
        raise ScheduleError(f"{self.name} has no loop {loop!r}; its loops are {[x.name for x in self.visible]}")

    def fusion_of(self, loop: str) -> Fusion | None:
        return next((f for f in self.fusions if any(piece.name == loop for piece in f.pieces)), None)

    def body_of(self, loop: str) -> str:
        """The running loop whose body is that of a visible one."""
        fusion = self.fusion_of(loop)
        if fusion is not None and loop != fusion.pieces[-1].name:
            raise ScheduleError(f"an iteration of {self.name}.{loop} is not a box, so nothing can be placed in it")
        return fusion.members[-1] if fusion else loop

    def strides(self, extents: Sequence[Index]) -> tuple[list[Index], Index]:
        """Row-major strides for a buffer of these extents, padded as `alignments` ask, and its size."""
        strides, size = [ONE] * len(extents), ONE
        for axis in reversed(range(len(extents))):
            for alignment in self.alignments:
                if alignment.axis == axis:
                    size += (alignment.offset - size) % alignment.factor
            strides[axis], size = size, size * extents[axis]
        return strides, size


@dataclass(frozen=True)
class Nest:
    """A kernel's blocks, each after those that it reads. `splits` has the factors of each stage and loop so far."""

    params: tuple[Param, ...]
    blocks: tuple[Block, ...]
    splits: tuple[tuple[str, str, tuple[Index, ...]], ...] = field(default=(), compare=False)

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

    def finished_by(self, name: str) -> list[Stage]:
        """The reductions in scratch whose epilogue this stage is."""
        sources = [self.by_name[x.name] for x in self[name].stage.operands if x.name in self.by_name]
        return [
            x.stage for x in sources if not x.store and epilogue_of(x.stage, [y.stage for y in self.readers(x.name)])
        ]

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
        return self.text({})

    def text(self, trips: Mapping[tuple[str, str], Index]) -> str:
        """The loops, indented. `trips` has tighter counts than their own, by stage and loop."""
        return "\n".join(line for block in self.blocks if block.site is None for line in self._lines(block, 0, trips))

    def _lines(self, block: Block, depth: int, trips: Mapping[tuple[str, str], Index]) -> Iterator[str]:
        for loop in block.visible:
            count = trips.get((block.name, loop.name), loop.trips)
            kind = f"tensorize({block.unit or ''})".removesuffix("()") if loop.name == block.tensorized else loop.kind
            yield f"{'  ' * depth}{kind} {block.name}.{loop.name} in {count}"
            depth += 1
            fusion = block.fusion_of(loop.name)
            body = fusion.members[-1] if fusion and loop is fusion.pieces[-1] else loop.name
            for guest in self.attached(Site(block.name, body)):
                yield from self._lines(guest, depth, trips)
        note = " (double buffer)" * block.doubled
        yield f"{'  ' * depth}{block.name} {'+=' if block.stage.reducer else '='} ...{note}"
