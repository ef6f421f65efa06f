"""Random legal schedules: steps are proposed blindly, and kept if the nest is still legal."""

import math
from collections import Counter

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ZERO, ceil_div, maximum
from einfuse._schedule.legality import verify
from einfuse._schedule.nest import Kind, Nest
from einfuse._schedule.steps import Annotate, ComputeAt, ComputeWith, Inline, Pack, Prefetch, Reorder, Rfactor, Split

_FACTORS = (1, 2, 2, 3, 3, 4, 5, 6, 8, 16, 19, 32)
_MOST_COPIES = 24  # of any stage's body, which keeps compiles short


class RandomSchedules:
    """Call it with a kernel. `used` counts the kinds of step that were kept, and `log` shows them."""

    def __init__(self, rng):
        self.rng, self.used, self.log = rng, Counter(), []

    def __call__(self, kernel):
        self.nest, self.steps = Nest.of(kernel), []
        rounds = [(self.inline, 0.25), (self.rfactor, 0.2), (self.pack, 0.3), (self.split, 0.8), (self.split, 0.5)]
        rounds += [(self.reorder, 0.6), (self.compute_with, 0.6), (self.compute_at, 0.85), (self.split, 0.15)]
        rounds += [(self.vectorize, 0.7), (self.parallel, 0.6), (self.unroll, 0.6), (self.unroll, 0.3)]
        for propose, chance in [*rounds, (self.prefetch, 0.15)]:
            for name in reversed(list(self.nest.by_name)):
                if self.rng.random() < chance and self.nest[name].loops:
                    propose(self.nest[name])
        self.log += [kernel.text, *map(repr, self.steps), repr(self.nest)]
        return self.steps

    def attempt(self, label, *steps):
        nest = self.nest
        try:
            for step in steps:
                nest = step.apply(nest)
            verify(nest)
        except ScheduleError:
            return False
        if max(_copies(nest, block) for block in nest.blocks) > _MOST_COPIES:
            return False
        self.nest = nest
        self.steps += steps
        self.used[label] += 1
        return True

    def inline(self, block):
        self.attempt("inline", Inline(block.name))

    def rfactor(self, block):
        axis = self.rng.choice(block.loops[block.stage.rank :] or block.loops).axis
        self.attempt("rfactor", Rfactor(block.name, axis, self.factor(block.loops[axis]), f"{block.name}r"))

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
        loop = self.rng.choice(block.loops)
        factor = self.factor(loop)
        label = "even split" if loop.trips % factor is ZERO else "uneven split"
        if sum(other.axis == loop.axis for other in block.loops) > 1:
            label = "nested split"
        self.attempt(label if isinstance(factor, int) else "split by a size", Split(block.name, loop.name, factor))

    def reorder(self, block):
        axes = self.rng.sample([loop.axis for loop in block.loops], len(block.loops))
        queues = {axis: iter([loop.name for loop in block.loops if loop.axis == axis]) for axis in axes}
        self.attempt("reorder", Reorder(block.name, tuple(next(queues[axis]) for axis in axes)))

    def sites(self, block):
        later = self.nest.blocks[self.nest.blocks.index(block) + 1 :]
        sites = [(host, loop) for host in later for loop in host.loops]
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
        self.expand(block, block.loops[-1], Kind.VECTOR, (2, 3, 4, 8, 12, 16, 16, 32))

    def unroll(self, block):
        if serial := [loop for loop in block.loops if loop.kind is Kind.SERIAL]:
            self.expand(block, self.rng.choice([serial[-1], self.rng.choice(serial)]), Kind.UNROLL, (2, 3, 4))

    def parallel(self, block):
        for loop in block.loops[: self.rng.randint(1, 3)]:
            if loop.kind is Kind.SERIAL:
                self.attempt("parallel", Annotate(block.name, loop.name, Kind.PARALLEL))

    def prefetch(self, block):
        if block.stage.operands:
            address = self.rng.choice(block.stage.all_axes).index * 1000 + 64
            tensor = self.rng.choice(block.stage.operands).name
            self.attempt("prefetch", Prefetch(block.name, self.rng.choice(block.loops).name, tensor, address))


def _copies(nest, block):
    """Roughly how often the block's body is emitted."""
    hosts = [block, *(nest[site.stage] for site in nest.sites_around(block))]
    expanded = [loop for host in hosts for loop in host.loops if loop.is_expanded]
    return math.prod(max(loop.trips.hi // (16 if loop.kind is Kind.VECTOR else 1), 1) * 1.3 for loop in expanded)
