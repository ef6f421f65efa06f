"""The schedule steps. A schedule is a list of them; `replay` turns it into a verified loop nest.

Stages and loops are named, never numbered. A stage's loops start with the names of its axes, and splitting `i0` gives
`i0o` and `i0i`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from einfuse._base.errors import ScheduleError
from einfuse._expr import build
from einfuse._expr.index import Axis, Index, IndexLike, as_index, ceil_div, minimum
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source, When, postorder
from einfuse._schedule.legality import verify
from einfuse._schedule.nest import Block, Hint, Kind, Loop, Nest, Site
from einfuse._tensor.ir import Stage, indices_of, make_axes
from einfuse._tensor.kernel import Kernel, handle


@dataclass(frozen=True)
class Split:
    """`for i` -> `for io: for ii in factor`. The factor need not divide the extent, and may depend on sizes."""

    stage: str
    loop: str
    factor: IndexLike

    def apply(self, nest: Nest) -> Nest:
        block, factor = nest[self.stage], as_index(self.factor)
        place = block.position(self.loop)
        loop = block.loops[place]
        if factor.lo < 1 or any(isinstance(var, Axis) for var in factor.vars):
            raise ScheduleError(f"cannot split {self.stage}.{self.loop} by {factor}: it must be a positive size")
        if loop.kind is not Kind.SERIAL:
            raise ScheduleError(f"{self.stage}.{self.loop} is already marked {loop.kind}; split it first")
        outer = Loop(loop.name + "o", loop.axis, loop.step * factor, ceil_div(loop.trips, factor))
        trips = factor if loop.trips.value is None else minimum(factor, loop.trips)
        inner = Loop(loop.name + "i", loop.axis, loop.step, trips)
        old, new = Site(self.stage, self.loop), Site(self.stage, inner.name)
        hints = tuple(replace(hint, loop=inner.name) if hint.loop == self.loop else hint for hint in block.hints)
        split = replace(block, loops=(*block.loops[:place], outer, inner, *block.loops[place + 1 :]), hints=hints)
        blocks = [split if b is block else replace(b, site=new) if b.site == old else b for b in nest.blocks]
        return replace(nest, blocks=tuple(blocks))


@dataclass(frozen=True)
class Reorder:
    """Put all of a stage's loops in this order, outermost first. The tiles of one axis stay coarse to fine."""

    stage: str
    loops: tuple[str, ...]

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        loops = tuple(block.loops[block.position(name)] for name in self.loops)
        if sorted(loops, key=lambda loop: loop.axis) != sorted(block.loops, key=lambda loop: loop.axis):
            raise ScheduleError(f"reorder must name each loop of {self.stage} once, and an outer tile before its inner")
        return nest.replacing(self.stage, replace(block, loops=loops))


@dataclass(frozen=True)
class Annotate:
    """Run a loop in parallel, unroll it, or vectorize it. A vectorized loop may span several registers."""

    stage: str
    loop: str
    kind: Kind

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        marked = block.loops[block.position(self.loop)]
        loops = tuple(replace(loop, kind=self.kind) if loop is marked else loop for loop in block.loops)
        return nest.replacing(self.stage, replace(block, loops=loops))


@dataclass(frozen=True)
class ComputeAt:
    """Compute a stage inside a loop that encloses all its readers, over just the region that they read there."""

    stage: str
    host: str
    loop: str

    def apply(self, nest: Nest) -> Nest:
        return nest.replacing(self.stage, replace(nest[self.stage], site=Site(self.host, self.loop), follows=None))


@dataclass(frozen=True)
class ComputeWith:
    """Compute a result inside the outer loops of another; its axis `i` follows the host's axis `follows[i]`."""

    stage: str
    host: str
    loop: str
    follows: tuple[int | None, ...]

    def apply(self, nest: Nest) -> Nest:
        site = Site(self.host, self.loop)
        return nest.replacing(self.stage, replace(nest[self.stage], site=site, follows=self.follows))


@dataclass(frozen=True)
class Inline:
    """Substitute a stage's body for each read of it."""

    stage: str

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        if block.store is not None or block.stage.reducer is not None:
            raise ScheduleError(f"{self.stage} cannot be inlined: it is a result or a reduction")
        _require_no_guests(nest, self.stage)

        def read(source: Source, indices: tuple[Index, ...]) -> Expr:
            if source.name != self.stage:
                return Read(source, indices)
            return Mapper(dict(zip(block.stage.axes, indices, strict=True))).expr(block.stage.body)

        mapper = Mapper({}, read)
        for reader in nest.readers(self.stage):
            store = reader.store and replace(reader.store, address=mapper.index(reader.store.address))
            stage = reader.stage.with_body(mapper.expr(reader.stage.body))
            nest = nest.replacing(reader.name, replace(reader, stage=stage, store=store))
        return nest.replacing(self.stage)


@dataclass(frozen=True)
class Pack:
    """Copy the stage's read number `read` into a new stage `name`, laid out in the order that the loops will read it.

    `order` lists axes of the stage, among them all that the read uses. With a `panel`, the last of them is cut into
    panels of that width: `b[k, n]` with order `(k, n)` becomes `name[n // panel, k, n % panel]`, padded with zeros.
    `order[:batch]` stay outside the panels. A pack of constants that is left at the root is done at compile time.
    """

    stage: str
    read: int
    name: str
    order: tuple[int, ...]
    panel: int | None = None
    batch: int = 0

    def apply(self, nest: Nest) -> Nest:
        block = nest[self.stage]
        stage = block.stage
        if self.name in nest.by_name or not 0 <= self.read < len(stage.reads):
            raise ScheduleError(f"{self.name} is taken, or {self.stage} has no read number {self.read}")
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
        body = Mapper(dict(zip(axes, position, strict=True))).expr(read)
        packed = Stage(self.name, own, build.when(inside, body, 0), origins=stage.origins)
        reading = Mapper({}, known={read: handle(packed)[subscripts]}).expr(stage.body)
        return nest.replacing(self.stage, Block.of(packed), replace(block, stage=stage.with_body(reading)))


@dataclass(frozen=True)
class Rfactor:
    """Reduce in two phases: a new stage `name` reduces each run of `length` along one reduction axis by itself.

    Its first axis numbers the runs, and so can be parallel. The stage is left to combine them, with fresh loops.
    """

    stage: str
    axis: int
    length: IndexLike
    name: str

    def apply(self, nest: Nest) -> Nest:
        block, length = nest[self.stage], as_index(self.length)
        stage = block.stage
        if stage.reducer is None or not stage.rank <= self.axis < len(stage.all_axes) or length.lo < 1:
            raise ScheduleError(f"rfactor needs a reduction axis of {self.stage} and a positive length")
        if self.name in nest.by_name or block.hints:
            raise ScheduleError(f"{self.name} is taken, or {self.stage} already prefetches")
        _require_no_guests(nest, self.stage)
        cut = stage.all_axes[self.axis]
        runs = ceil_div(cut.extent, length)
        axes = make_axes([runs, *stage.shape])
        reduce_axes = make_axes([length if axis is cut else axis.extent for axis in stage.reduce_axes], "k")
        values = dict(zip(stage.all_axes, indices_of(axes[1:] + reduce_axes), strict=True))
        values[cut] += axes[0].index * length
        inside = build.less(values[cut], cut.extent)
        body = build.when(inside, Mapper(values).expr(stage.body), stage.reducer.identity(stage.dtype))
        partial = Stage(self.name, axes, body, reduce_axes, stage.reducer, stage.origins)
        (run,) = make_axes([runs], "k")
        term = handle(partial)[indices_of((run, *stage.axes))]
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
        if self.tensor not in [operand.name for operand in block.stage.operands]:
            raise ScheduleError(f"{self.stage} does not read {self.tensor}")
        if self.address.lookups or {var for var in self.address.vars if isinstance(var, Axis)} - {
            *block.stage.all_axes
        }:
            raise ScheduleError(f"the address {self.address} is not an index over the axes of {self.stage}")
        hint = Hint(self.loop, self.tensor, self.address)
        return nest.replacing(self.stage, replace(block, hints=(*block.hints, hint)))


def _require_no_guests(nest: Nest, stage: str) -> None:
    for block in nest.blocks:
        if block.site is not None and block.site.stage == stage:
            raise ScheduleError(f"{block.name} is computed inside the loops of {stage}, which this step replaces")


Step = Split | Reorder | Annotate | ComputeAt | ComputeWith | Inline | Pack | Rfactor | Prefetch


def replay(kernel: Kernel, steps: Iterable[Step]) -> Nest:
    """The kernel's loop nest after `steps`. Only the result has to be legal, so their order is mostly free."""
    nest = Nest.of(kernel)
    for step in steps:
        nest = step.apply(nest)
    verify(nest)
    return nest
