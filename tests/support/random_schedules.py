"""Random legal schedules: steps are proposed blindly, and kept if the nest is still legal."""

import json
import math
from collections import Counter

from einfuse._api.compile import settings_for
from einfuse._api.sources import open_source
from einfuse._base.errors import ScheduleError
from einfuse._build import pipeline
from einfuse._expr.index import ZERO, ceil_div, maximum
from einfuse._schedule.calls import encode, stored_steps
from einfuse._schedule.keys import size_names
from einfuse._schedule.nest import Kind, Nest
from einfuse._schedule.steps import (
    Annotate,
    CacheRead,
    CacheWrite,
    ComputeAt,
    ComputeRoot,
    ComputeWith,
    DoubleBuffer,
    FollowFusedSplit,
    FollowSplit,
    Fuse,
    Inline,
    Pack,
    Pragma,
    Prefetch,
    Reorder,
    Rfactor,
    Split,
    StorageAlign,
    runnable,
)
from einfuse._target.cpu import AVX2
from einfuse._target.gpu import cuda

_FACTORS = (1, 2, 2, 3, 3, 4, 5, 6, 8, 16, 19, 32)
_MOST_COPIES = 24  # of any stage's body, which keeps compiles short


def kernels_of(source, shapes=None):
    """The kernels that a schedule would be asked for."""
    settings = settings_for("cpu", 2)
    _, instances = pipeline.fuse(pipeline.rewrite(open_source(source).load(shapes or {}, {}), settings), settings)
    return list(dict.fromkeys(instance.kernel for instance in instances))


class RandomSchedules:
    """Call it with a kernel. `used` counts the kinds of step that were kept, and `log` shows them.

    The steps that it returns have been through their stored form.
    """

    target = AVX2

    def __init__(self, rng):
        self.rng, self.used, self.log = rng, Counter(), []

    def __call__(self, kernel):
        self.nest, self.steps = Nest.of(kernel), []
        rounds = [(self.inline, 0.25), (self.cache_write, 0.15), (self.cache_read, 0.15), (self.fuse, 0.15)]
        rounds += [(self.rfactor, 0.2), (self.pack, 0.3), (self.split, 0.8), (self.follow, 0.15), (self.split, 0.5)]
        rounds += [(self.reorder, 0.6), (self.compute_with, 0.6), (self.compute_at, 0.85), (self.compute_root, 0.05)]
        rounds += [(self.fuse, 0.3), (self.split, 0.15), (self.vectorize, 0.7), (self.parallel, 0.6)]
        rounds += [(self.unroll, 0.6), (self.unroll, 0.3), (self.pragma, 0.15), (self.storage_align, 0.2)]
        for propose, chance in [*rounds, *self.last_rounds()]:
            for name in reversed(list(self.nest.by_name)):
                if self.rng.random() < chance and self.nest[name].loops:
                    propose(self.nest[name])
        self.log += [kernel.text, *map(repr, self.steps), repr(self.nest)]
        return stored_steps(
            kernel, json.loads(json.dumps([encode(x, size_names(kernel)) for x in self.steps])), self.target
        )

    def last_rounds(self):
        return [(self.prefetch, 0.15)]

    def attempt(self, label, *steps):
        nest = self.nest
        try:
            for step in steps:
                nest = step.apply(nest)
            real = runnable(nest, self.target)
        except ScheduleError:
            return False
        if max(_copies(real, block) for block in real.blocks) > _MOST_COPIES:
            return False
        self.nest = nest
        self.steps += steps
        self.used[label] += 1
        return True

    def inline(self, block):
        self.attempt("inline", Inline(block.name))

    def cache_write(self, block):
        self.attempt("cache_write", CacheWrite(block.name, f"{block.name}w"))

    def cache_read(self, block):
        if block.stage.operands:
            tensor = self.rng.choice(block.stage.operands).name
            readers = [x.name for x in self.nest.readers(tensor) if x is block or self.rng.random() < 0.5]
            self.attempt("cache_read", CacheRead(tensor, tuple(readers), f"{block.name}c"))

    def fuse(self, block):
        first = self.rng.randrange(len(block.visible))
        names = tuple(loop.name for loop in block.visible[first : first + self.rng.randint(2, 3)])
        if self.attempt("fuse", Fuse(block.name, names)) and self.rng.random() < 0.6:
            fused = self.nest[block.name].find("_".join(names))
            if self.attempt("split a fusion", Split(block.name, fused.name, self.factor(fused))):
                self.used["cut fused tiles" if self.nest[block.name].fusion_of(fused.name + "o") else "merge axes"] += 1

    def follow(self, block):
        if sources := [entry[:2] for entry in self.nest.splits]:
            loop, level = self.rng.choice(block.visible).name, self.rng.randrange(2)
            if self.rng.random() < 0.5:
                self.attempt("follow", FollowSplit(block.name, loop, self.rng.choice(sources), level + 1))
            else:
                self.attempt("follow fused", FollowFusedSplit(block.name, loop, tuple(sources[-2:]), 0, bool(level)))

    def compute_root(self, block):
        if block.site is not None:
            self.attempt("compute_root", ComputeRoot(block.name))

    def pragma(self, block):
        loop, most = self.rng.choice(block.visible).name, self.rng.choice([0, 4, 16])
        self.attempt("pragma", Pragma(block.name, loop, "auto_unroll_max_step", most))

    def storage_align(self, block):
        axis, factor = self.rng.randrange(block.stage.rank + 1), self.rng.choice([2, 8, 32])
        self.attempt("storage_align", StorageAlign(block.name, axis, factor, self.rng.randrange(factor)))

    def rfactor(self, block):
        loop = self.rng.choice([loop for loop in block.loops if block.reduces(loop)] or block.loops)
        position, interleaved = self.rng.randint(0, block.stage.rank), self.rng.random() < 0.5
        step = Rfactor(block.name, loop.axis, self.factor(loop), f"{block.name}r", position, interleaved)
        self.attempt("rfactor interleaved" if interleaved else "rfactor", step)

    def pack(self, block):
        if reads := block.stage.reads:
            number = self.rng.randrange(len(reads))
            order = [place for place, axis in enumerate(block.stage.all_axes) if axis in reads[number].vars]
            self.rng.shuffle(order)
            panel, batch = self.rng.choice([None, 3, 4, 16]), self.rng.randrange(max(len(order), 1))
            step = Pack(block.name, number, f"{block.name}p", tuple(order), panel, batch)
            self.attempt("pack in panels" if panel else "pack", step)

    def factor(self, loop):
        if loop.trips.value is None and self.rng.random() < 0.15:
            return maximum(ceil_div(loop.trips, self.rng.randint(2, 3)), 1)
        return self.rng.choice([factor for factor in _FACTORS if factor <= loop.trips.hi + 2])

    def split(self, block):
        loop = self.rng.choice(block.visible)
        factor = self.factor(loop)
        if self.rng.random() < 0.15:
            self.attempt("split in three", Split(block.name, loop.name, (factor, 2), self.rng.random() < 0.5))
            return
        label = "even split" if loop.trips % factor is ZERO else "uneven split"
        if sum(other.axis == loop.axis for other in block.loops) > 1:
            label = "nested split"
        self.attempt(label if isinstance(factor, int) else "split by a size", Split(block.name, loop.name, factor))

    def reorder(self, block):
        axes = self.rng.sample([loop.axis for loop in block.visible], len(block.visible))
        queues = {axis: iter([loop.name for loop in block.visible if loop.axis == axis]) for axis in axes}
        self.attempt("reorder", Reorder(block.name, tuple(next(queues[axis]) for axis in axes)))

    def sites(self, block):
        later = self.nest.blocks[self.nest.blocks.index(block) + 1 :]
        sites = [(host, loop) for host in later for loop in host.visible]
        return self.rng.sample(sites, min(len(sites), 8))

    def compute_at(self, block):
        for host, loop in self.sites(block) if block.site is None else ():
            if self.attempt("compute_at", ComputeAt(block.name, host.name, loop.name)):
                return

    def compute_with(self, block):
        for host, loop in self.sites(block) if block.store or self.rng.random() < 0.2 else ():
            free, follows = list(range(host.stage.rank)), []
            for extent in block.stage.shape:
                follows.append(next((axis for axis in free if host.stage.shape[axis] is extent), None))
                free = [axis for axis in free if axis != follows[-1]]
            if self.attempt("compute_with", ComputeWith(block.name, host.name, loop.name, tuple(follows))):
                return

    def expand(self, block, loop, kind, factors):
        label = f"{kind} a reduction" if block.reduces(loop) else str(kind)
        if self.rng.random() < 0.3 or not self.attempt(label, Annotate(block.name, loop.name, kind)):
            split = Split(block.name, loop.name, self.rng.choice(factors))
            self.attempt(label, split, Annotate(block.name, loop.name + "i", kind))

    def vectorize(self, block):
        self.expand(block, block.visible[-1], Kind.VECTOR, (2, 3, 4, 8, 12, 16, 16, 32))

    def unroll(self, block):
        if serial := [loop for loop in block.visible if loop.kind is Kind.SERIAL]:
            self.expand(block, self.rng.choice([serial[-1], self.rng.choice(serial)]), Kind.UNROLL, (2, 3, 4))

    def parallel(self, block):
        for loop in block.visible[: self.rng.randint(1, 3)]:
            if loop.kind is Kind.SERIAL:
                self.attempt("parallel", Annotate(block.name, loop.name, Kind.PARALLEL))

    def prefetch(self, block):
        if block.stage.operands:
            address = self.rng.choice(block.stage.all_axes).index * 1000 + 64
            tensor = self.rng.choice(block.stage.operands).name
            self.attempt("prefetch", Prefetch(block.name, self.rng.choice(block.loops).name, tensor, address))


class RandomGpuSchedules(RandomSchedules):
    target = cuda(90)

    def last_rounds(self):
        return [(self.bind, 0.9), (self.bind, 0.7), (self.bind, 0.5), (self.double_buffer, 0.8)]

    def cache_read(self, block):
        for tensor in block.stage.operands[:2]:
            scope = self.rng.choice(["shared", "shared", "local"])
            self.attempt(f"{scope} copy", CacheRead(tensor.name, (block.name,), f"{block.name}c{tensor.name}", scope))

    def parallel(self, block):
        kind = self.rng.choice([Kind.BLOCK_X, Kind.BLOCK_Y, Kind.BLOCK_Z])
        self.attempt("blocks", Annotate(block.name, self.rng.choice(block.visible[:2]).name, kind))

    def bind(self, block):
        loop = self.rng.choice(block.visible)
        kind = self.rng.choice([Kind.THREAD_X, Kind.THREAD_X, Kind.THREAD_Y, Kind.THREAD_Z, Kind.VIRTUAL_THREAD])
        label = (
            "across threads" if block.reduces(loop) else "cooperative" if block.site else str(kind).partition(".")[0]
        )
        if self.rng.random() < 0.5 or not self.attempt(label, Annotate(block.name, loop.name, kind)):
            split = Split(block.name, loop.name, self.rng.choice([2, 3, 4, 8, 32]))
            self.attempt(label, split, Annotate(block.name, loop.name + "i", kind))

    def double_buffer(self, block):
        self.attempt("double buffer", DoubleBuffer(block.name))


def _copies(nest, block):
    """Roughly how often the block's body is emitted."""
    hosts = [block, *(nest[site.stage] for site in nest.sites_around(block))]
    expanded = [loop for host in hosts for loop in host.loops if loop.is_expanded]
    return math.prod(max(loop.trips.hi // (16 if loop.kind is Kind.VECTOR else 1), 1) * 1.3 for loop in expanded)
