"""The schedule steps. A schedule is a list of them; `replay` turns it into a verified loop nest.

Stages and loops are named, never numbered. A stage's loops start with the names of its axes, and splitting `i0` gives
`i0o` and `i0i`. Records store each step's fields by position, so a new field goes last and has a default.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from einfuse._base.errors import ScheduleError
from einfuse._expr import build
from einfuse._expr.index import ONE, Axis, Index, IndexLike, as_index, ceil_div, is_nonneg, maximum, product
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, When, postorder
from einfuse._schedule.edits import members_of, redirected, split_loop, with_loops
from einfuse._schedule.gpu.limits import verify_for_gpu
from einfuse._schedule.legality import verify
from einfuse._schedule.nest import Alignment, Block, Fusion, Hint, Kind, Loop, Nest, Site
from einfuse._schedule.realize import realize, with_flat_reads
from einfuse._schedule.tensorize import on_its_unit
from einfuse._target.gpu import AnyTarget, Gpu
from einfuse._tensor.ir import Reducer, Stage, compute, indices_of, make_axes
from einfuse._tensor.kernel import Kernel, handle

_WIDEST_ALIGNMENT = 1 << 16


@dataclass(frozen=True)
class Split:
    """`for i` -> `for io: for ii in factor`. A factor need not divide the extent, and may depend on sizes.

    Several factors give the lengths of as many inner loops, or with `outer` those of the outer ones.
    """

    stage: str
    loop: str
    factor: IndexLike | tuple[IndexLike, ...]
    outer: bool = False

    def apply(self, nest: Nest) -> Nest:
        factors = tuple(map(as_index, self.factor if isinstance(self.factor, tuple) else [self.factor]))
        if not factors or any(not is_nonneg(x - 1) or any(isinstance(var, Axis) for var in x.vars) for x in factors):
            raise ScheduleError(f"cannot split {self.stage}.{self.loop} by {self.factor}: it must be a positive size")
        if (kind := nest[self.stage].find(self.loop).kind) is not Kind.SERIAL:
            raise ScheduleError(f"{self.stage}.{self.loop} is already marked {kind}; split it first")
        for level, factor in enumerate(factors):
            name = self.loop + "i" * level
            trips = nest[self.stage].find(name).trips
            length = maximum(ceil_div(trips, factor), 1) if self.outer else product(factors[level:])
            nest = split_loop(nest, self.stage, name, length)
        return replace(nest, splits=(*nest.splits, (self.stage, self.loop, factors)))


@dataclass(frozen=True)
class FollowSplit:
    """Split as the stage and loop `source` were, into `levels` + 1 loops; the last takes all the factors left."""

    stage: str
    loop: str
    source: tuple[str, str]
    levels: int

    def apply(self, nest: Nest) -> Nest:
        factors, last = _factors_of(nest, self.source, self.levels - 1), self.levels - 1
        return Split(self.stage, self.loop, (*factors[:last], product(factors[last:]))).apply(nest)


@dataclass(frozen=True)
class FollowFusedSplit:
    """Split in two, by the product of the factors at `level` of several earlier splits."""

    stage: str
    loop: str
    sources: tuple[tuple[str, str], ...]
    level: int
    outer: bool = False

    def apply(self, nest: Nest) -> Nest:
        factor = product(_factors_of(nest, source, self.level)[self.level] for source in self.sources)
        return Split(self.stage, self.loop, factor, self.outer).apply(nest)


def _factors_of(nest: Nest, source: tuple[str, str], level: int) -> tuple[Index, ...]:
    factors = next((entry[2] for entry in reversed(nest.splits) if entry[:2] == source), None)
    if factors is None:
        raise ScheduleError(f"{'.'.join(source)} was never split, so there is nothing to follow")
    if not 0 <= level < len(factors):
        raise ScheduleError(f"{'.'.join(source)} was split by {len(factors)} factor(s), so it has no such level")
    return factors


@dataclass(frozen=True)
class Fuse:
    """`for i: for j` -> `for i_j`, for neighbouring loops."""

    stage: str
    loops: tuple[str, ...]

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        loops, visible = tuple(map(block.find, self.loops)), block.visible
        if len(loops) < 2 or loops != visible[visible.index(loops[0]) :][: len(loops)]:
            raise ScheduleError(f"fuse needs two or more neighbouring loops of {self.stage}, outermost first")
        if len({block.reduces(loop) for loop in loops}) > 1 or any(x.kind is not Kind.SERIAL for x in loops):
            raise ScheduleError(f"loops of {self.stage} to fuse must be unmarked, and all reduce or none")
        members = tuple(member.name for loop in loops for member in members_of(block, loop.name))
        if any(nest.attached(Site(self.stage, member)) for member in members[:-1]):
            raise ScheduleError(f"a stage is computed between the loops of {self.stage} that this would fuse")
        fused = Loop("_".join(self.loops), loops[0].axis, ONE, product(loop.trips for loop in loops))
        others = [fusion for fusion in block.fusions if fusion.members[0] not in members]
        return nest.replacing(self.stage, replace(block, fusions=(*others, Fusion(members, (fused,)))))


@dataclass(frozen=True)
class Reorder:
    """Put all of a stage's loops in this order, outermost first. The tiles of one axis stay coarse to fine."""

    stage: str
    loops: tuple[str, ...]

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        loops = tuple(member for name in self.loops for member in members_of(block, name))
        if sorted(loops, key=lambda loop: loop.axis) != sorted(block.loops, key=lambda loop: loop.axis):
            raise ScheduleError(f"reorder must name each loop of {self.stage} once, and an outer tile before its inner")
        return nest.replacing(self.stage, replace(block, loops=loops))


@dataclass(frozen=True)
class Annotate:
    """Run a loop in parallel, unroll it, vectorize it or bind it. A vectorized loop may span several registers."""

    stage: str
    loop: str
    kind: Kind

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        return nest.replacing(self.stage, with_loops(block, self.loop, replace(block.find(self.loop), kind=self.kind)))


@dataclass(frozen=True)
class Pragma:
    """`auto_unroll_max_step` unrolls the innermost nests within a loop that take at most `value` steps."""

    stage: str
    loop: str
    name: str
    value: int

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        if self.name != "auto_unroll_max_step" or self.value < 0:
            raise ScheduleError(f"the only pragma is auto_unroll_max_step with a count, not {self.name} {self.value}")
        fusion = block.fusion_of(block.find(self.loop).name)
        unrolling = fusion.members[0] if fusion else self.loop, self.value
        return nest.replacing(self.stage, replace(block, unrolling=unrolling))


@dataclass(frozen=True)
class StorageAlign:
    """Pad a stage's buffer so that the stride of an axis is `offset` modulo `factor`."""

    stage: str
    axis: int
    factor: int
    offset: int

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        if not (0 <= self.axis < block.stage.rank and 0 <= self.offset < self.factor <= _WIDEST_ALIGNMENT):
            raise ScheduleError(
                f"storage_align needs an output axis of {self.stage}, and 0 <= offset < factor <= {_WIDEST_ALIGNMENT}"
            )
        others = [alignment for alignment in block.alignments if alignment.axis != self.axis]
        alignments = (*others, Alignment(self.axis, self.factor, self.offset))
        return nest.replacing(self.stage, replace(block, alignments=alignments))


@dataclass(frozen=True)
class ComputeAt:
    """Compute a stage inside a loop that encloses all its readers, over just the region that they read there."""

    stage: str
    host: str
    loop: str

    def apply(self, nest: Nest) -> Nest:
        site = Site(self.host, nest[self.host].body_of(self.loop))
        return nest.replacing(self.stage, replace(nest[self.stage], site=site, follows=None))


@dataclass(frozen=True)
class ComputeWith:
    """Compute a result inside the outer loops of another; its axis `i` follows the host's axis `follows[i]`."""

    stage: str
    host: str
    loop: str
    follows: tuple[int | None, ...]

    def apply(self, nest: Nest) -> Nest:
        site = Site(self.host, nest[self.host].body_of(self.loop))
        return nest.replacing(self.stage, replace(nest[self.stage], site=site, follows=self.follows))


@dataclass(frozen=True)
class ComputeRoot:
    """Compute all of a stage in a launch of its own, as at the start."""

    stage: str

    def apply(self, nest: Nest) -> Nest:
        return nest.replacing(self.stage, replace(nest[self.stage], site=None, follows=None))


@dataclass(frozen=True)
class CacheRead:
    """Make `readers` read a tensor through a new stage `name` that copies it."""

    tensor: str
    readers: tuple[str, ...]
    name: str
    scope: str = "local"

    def apply(self, nest: Nest) -> Nest:
        _require_new(nest, self.name, self.scope)
        readers = [block for block in nest.readers(self.tensor) if block.name in self.readers]
        if not readers or len(readers) != len(self.readers):
            known = [block.name for block in nest.readers(self.tensor)]
            raise ScheduleError(f"cache_read needs some of the stages that read {self.tensor!r}, which are {known}")
        if any(block.store is not None and block.store.param.name == self.tensor for block in nest.blocks):
            raise ScheduleError(f"the kernel stores to {self.tensor}, so a copy would go stale")
        source = next(operand for operand in readers[0].stage.operands if operand.name == self.tensor)
        copy = compute(self.name, source.shape, lambda position: source[position])
        nest = nest.replacing(readers[0].name, replace(Block.of(copy), scope=self.scope), readers[0])
        return redirected(nest, self.tensor, handle(copy).__getitem__, self.readers)


@dataclass(frozen=True)
class CacheWrite:
    """Move a stage's computation to a new stage `name`, and leave the stage to copy from that."""

    stage: str
    name: str
    scope: str = "local"

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        stage = block.stage
        _require_new(nest, self.name, self.scope)
        _require_no_guests(nest, self.stage)
        if block != Block.of(stage, block.store):
            raise ScheduleError(f"cache_write must be the first step on {self.stage}, since it replaces its loops")
        if block.store is not None and (block.store.serial or block.store.param in stage.body.sources):
            raise ScheduleError(f"{self.stage} is a scatter, whose stores cannot be put off")
        cache = Stage(self.name, stage.axes, stage.body, stage.reduce_axes, stage.reducer, stage.origins)
        copy = Stage(stage.name, stage.axes, handle(cache)[indices_of(stage.axes)], origins=stage.origins)
        return nest.replacing(self.stage, replace(Block.of(cache), scope=self.scope), Block.of(copy, block.store))


@dataclass(frozen=True)
class Inline:
    """Substitute a stage's body for each read of it."""

    stage: str

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        if block.store is not None or block.stage.reducer is not None:
            raise ScheduleError(f"{self.stage} cannot be inlined: it is a result or a reduction")
        _require_no_guests(nest, self.stage)

        def value(indices: tuple[Index, ...]) -> Expr:
            return Mapper(dict(zip(block.stage.axes, indices, strict=True))).expr(block.stage.body)

        return redirected(nest, self.stage, value).replacing(self.stage)


@dataclass(frozen=True)
class Pack:
    """Copy the stage's read number `read` into a new stage `name`, laid out in the order that the loops will read it.

    `order` lists axes of the stage, among them all that the read uses. With a `panel`, the last of them is cut into
    panels of that width: `b[k, n]` with order `(k, n)` becomes `name[n // panel, k, n % panel]`, padded with zeros.
    `order[:batch]` stay outside the panels. A pack of constants that is left at the root is done at compile time.
    If it `widens`, a half-precision read is copied as float32.
    """

    stage: str
    read: int
    name: str
    order: tuple[int, ...]
    panel: int | None = None
    batch: int = 0
    widens: bool = False

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        stage = block.stage
        _require_new(nest, self.name)
        if not 0 <= self.read < len(stage.reads):
            raise ScheduleError(f"{self.stage} has no read number {self.read}")
        if not set(self.order) <= set(range(len(stage.all_axes))):
            raise ScheduleError(f"the order of a pack must list axes of {self.stage}, which has {len(stage.all_axes)}")
        read, axes = stage.reads[self.read], [stage.all_axes[place] for place in self.order]
        if len(set(axes)) != len(axes) or {var for var in read.vars if isinstance(var, Axis)} - set(axes):
            raise ScheduleError(f"the order of a pack must name each axis that {read} uses, once")
        if any(isinstance(node, When) and read in postorder(node.args[1:]) for node in postorder([stage.body])):
            raise ScheduleError(f"{read} is guarded by a condition, so it cannot be copied whole")
        if block.store is not None and block.store.param in read.sources:
            raise ScheduleError(f"{self.stage} stores to what {read} reads, so a copy would go stale")
        if self.panel is not None and not (self.panel > 0 and 0 <= self.batch < len(axes)):
            raise ScheduleError("a panel needs a positive width, and an axis to cut")
        extents, subscripts = [axis.extent for axis in axes], list(indices_of(axes))
        if self.panel is not None:
            extents[self.batch :] = [ceil_div(extents[-1], self.panel), *extents[self.batch : -1], as_index(self.panel)]
            cut = subscripts[-1]
            subscripts[self.batch :] = [cut // self.panel, *subscripts[self.batch : -1], cut % self.panel]
        own = make_axes(extents)
        position = list(indices_of(own))
        if self.panel is not None:
            first = position.pop(self.batch) * self.panel
            position[-1] += first
        inside = build.all_of(build.less(index, axis.extent) for index, axis in zip(position, axes, strict=True))
        copied = build.cast(read, read.dtype.accumulator) if self.widens else read
        body = Mapper(dict(zip(axes, position, strict=True))).expr(copied)
        packed = Stage(self.name, own, build.when(inside, body, 0), origins=stage.origins)
        reading = Mapper(
            {}, known={read: build.cast(element := handle(packed)[subscripts], read.dtype), copied: element}
        ).expr(stage.body)
        return nest.replacing(self.stage, Block.of(packed), replace(block, stage=stage.with_body(reading)))


@dataclass(frozen=True)
class Rfactor:
    """Reduce in two phases: a new stage `name` reduces each run of `length` along one reduction axis by itself.

    Its axis at `position` numbers the runs, and so can be parallel. If `interleaved`, that axis is the place within a
    run instead, and the runs are reduced. The stage is left to combine the parts, with fresh loops.
    """

    stage: str
    axis: int
    length: IndexLike
    name: str
    position: int = 0
    interleaved: bool = False

    def apply(self, nest: Nest) -> Nest:
        block, length = nest[self.stage], as_index(self.length)
        stage = block.stage
        if stage.reducer is None or not stage.rank <= self.axis < len(stage.all_axes) or length.lo < 1:
            raise ScheduleError(f"rfactor needs a reduction axis of {self.stage} and a positive length")
        if not 0 <= self.position <= stage.rank or any(isinstance(var, Axis) for var in length.vars):
            raise ScheduleError(f"rfactor needs a position from 0 to {stage.rank}, and a length of sizes alone")
        if block.hints:
            raise ScheduleError(f"{self.stage} already prefetches")
        _require_new(nest, self.name)
        _require_no_guests(nest, self.stage)
        cut, at = stage.all_axes[self.axis], self.position
        runs = ceil_div(cut.extent, length)
        parts, terms = (length, runs) if self.interleaved else (runs, length)
        axes = make_axes([*stage.shape[:at], parts, *stage.shape[at:]])
        reduce_axes = make_axes([terms if axis is cut else axis.extent for axis in stage.reduce_axes], "k")
        values = dict(zip(stage.all_axes, indices_of(axes[:at] + axes[at + 1 :] + reduce_axes), strict=True))
        values[cut] = (
            values[cut] * length + axes[at].index if self.interleaved else values[cut] + axes[at].index * length
        )
        inside = build.less(values[cut], cut.extent)
        body = build.when(inside, Mapper(values).expr(stage.body), stage.reducer.identity(stage.dtype))
        partial = Stage(self.name, axes, body, reduce_axes, stage.reducer, stage.origins)
        (run,) = make_axes([parts], "k")
        term = handle(partial)[indices_of((*stage.axes[:at], run, *stage.axes[at:]))]
        total = Block.of(Stage(stage.name, stage.axes, term, [run], stage.reducer, stage.origins), block.store)
        return nest.replacing(self.stage, Block.of(partial), replace(total, site=block.site, follows=block.follows))


@dataclass(frozen=True)
class Prefetch:
    """At each iteration of a loop, start fetching a tensor in memory at `address`, an index over the stage's axes."""

    stage: str
    loop: str
    tensor: str
    address: Index

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        block.position(self.loop)
        if self.tensor not in [self.stage, *(operand.name for operand in block.stage.operands)]:
            raise ScheduleError(f"{self.stage} does not read {self.tensor}")
        if self.address.lookups or {var for var in self.address.vars if isinstance(var, Axis)} - {
            *block.stage.all_axes
        }:
            raise ScheduleError(f"the address {self.address} is not an index over the axes of {self.stage}")
        hint = Hint(self.loop, self.tensor, self.address)
        return nest.replacing(self.stage, replace(block, hints=(*block.hints, hint)))


@dataclass(frozen=True)
class DoubleBuffer:
    """Keep two copies of a stage in shared memory, and fetch one for the next iteration while the other is read."""

    stage: str

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        if block.stage.reducer is not None or block.store is not None:
            raise ScheduleError(f"{self.stage} cannot have a double buffer: it is a result or a reduction")
        return nest.replacing(self.stage, replace(block, doubled=True))


@dataclass(frozen=True)
class Tensorize:
    """Do a loop of a sum, and the accumulators inside it, on the target's matrix unit for its operands."""

    stage: str
    loop: str

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        if not block.reduces(block.find(self.loop)) or block.stage.reducer is not Reducer.SUM:
            raise ScheduleError(f"{self.stage}.{self.loop} cannot be tensorized: it is not the loop of a sum")
        return nest.replacing(self.stage, replace(block, tensorized=self.loop))


def _require_no_guests(nest: Nest, stage: str) -> None:
    for block in nest.blocks:
        if block.site is not None and block.site.stage == stage:
            raise ScheduleError(f"{block.name} is computed inside the loops of {stage}, which this step replaces")


def _require_new(nest: Nest, name: str, scope: str = "local") -> None:
    if name in nest.by_name or any(param.name == name for param in nest.params):
        raise ScheduleError(f"the name {name} is taken")
    if not name.isidentifier():
        raise ScheduleError(f"{name!r} cannot name a stage: it is not an identifier")
    if scope not in ("local", "shared"):
        raise ScheduleError(f"the scope of a cache is 'local' or 'shared', not {scope!r}")


LoopStep = Split | FollowSplit | FollowFusedSplit | Fuse | Reorder | Annotate | Pragma | Prefetch | Tensorize
StageStep = Inline | CacheRead | CacheWrite | Pack | Rfactor | StorageAlign | DoubleBuffer
Step = LoopStep | StageStep | ComputeAt | ComputeWith | ComputeRoot


def replay(kernel: Kernel, steps: Iterable[Step], target: AnyTarget) -> Nest:
    """The nest that runs after `steps`. Only the result has to be legal, so their order is mostly free."""
    nest = Nest.of(kernel)
    for step in steps:
        nest = step.apply(nest)
    return runnable(nest, target)


def runnable(nest: Nest, target: AnyTarget) -> Nest:
    """The nest as lowering reads it, if it is legal on the target. For a GPU it keeps its fusions."""
    if isinstance(target, Gpu):
        verify(realize(nest))
        nest = with_flat_reads(nest)
        verify_for_gpu(nest, target)
        return nest
    for block in nest.blocks:
        if block.doubled:
            raise ScheduleError(f"{block.name} uses a double buffer, which a CPU does not have")
        for loop in block.visible:
            if loop.kind.is_bound:
                raise ScheduleError(f"{block.name}.{loop.name} is bound to {loop.kind}, which a CPU does not have")
    nest = realize(nest)
    for block in (block for block in nest.blocks if block.tensorized):
        nest = nest.replacing(block.name, on_its_unit(nest, block, target))
    verify(nest)
    return nest
