"""Writes down steps while keeping the nest that they give, and lays out one stage's loops from the outside in."""

from math import prod

from einfuse._expr.index import Axis, Index, IndexLike
from einfuse._expr.scalar import Read
from einfuse._schedule.nest import Kind, Nest, Site
from einfuse._schedule.steps import Annotate, ComputeAt, ComputeWith, Reorder, Split, Step
from einfuse._target.cpu import Target
from einfuse._tensor.contraction import product_of
from einfuse._tensor.ir import Stage, flatten, row_major_strides, tensor_of
from einfuse._tensor.kernel import Kernel
from einfuse._tensor.patterns import estimate, in_step

IRREGULAR = 1 << 40  # the stride of an access that is not affine


class Draft:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.nest = kernel, Nest.of(kernel)
        self.steps: list[Step] = []

    def add(self, step: Step) -> None:
        self.nest = step.apply(self.nest)
        self.steps.append(step)

    def stage(self, name: str) -> Stage:
        return self.nest[name].stage

    def place(self, name: str, site: Site, shared: int) -> None:
        """Compute a stage at `site`. A result follows the host's first `shared` axes."""
        block = self.nest[name]
        if block.store is None:
            self.add(ComputeAt(name, site.stage, site.loop))
        else:
            follows = tuple(axis if axis < shared else None for axis in range(block.stage.rank))
            self.add(ComputeWith(name, site.stage, site.loop, follows))


class Script(Draft):
    """For a CPU."""

    def __init__(self, kernel: Kernel, target: Target, threads: int) -> None:
        super().__init__(kernel)
        self.target, self.threads = target, threads

    def lanes(self, stage: Stage) -> int:
        """How many of the stage's elements one register holds; narrow types are vectorized like float32."""
        return self.target.lanes * 4 // max(stage.dtype.bytes, 4)


class Loops:
    """Each call makes the next loop inward. `finish` records the order and the annotations."""

    def __init__(self, script: Script, stage: str) -> None:
        self.script, self.stage = script, stage
        self._remaining = {loop.axis: loop.name for loop in script.nest[stage].loops}
        self._order: list[tuple[str, Kind]] = []

    @property
    def site(self) -> Site | None:
        """The body of the last loop made."""
        return Site(self.stage, self._order[-1][0]) if self._order else None

    def cut(self, axis: int, factor: IndexLike, kind: Kind = Kind.SERIAL) -> str:
        """A loop over tiles of `factor` along an axis."""
        name = self._remaining[axis]
        self.script.add(Split(self.stage, name, factor))
        self._remaining[axis] = name + "i"
        self._order.append((name + "o", kind))
        return name + "o"

    def take(self, axis: int, kind: Kind = Kind.SERIAL) -> None:
        """The last loop of an axis, if it has not been made yet."""
        if axis in self._remaining:
            self._order.append((self._remaining.pop(axis), kind))

    def finish(self) -> None:
        assert not self._remaining
        order = tuple(name for name, _ in self._order)
        if order != tuple(loop.name for loop in self.script.nest[self.stage].loops):
            self.script.add(Reorder(self.stage, order))
        for name, kind in self._order:
            if kind is not Kind.SERIAL:
                self.script.add(Annotate(self.stage, name, kind))


def following(nest: Nest, name: str, axis: int) -> dict[str, int]:
    """For a stage and those that lead to it, the axis that is read in step with this one of its own."""
    return in_step([block.stage for block in nest.blocks], {name: axis}, lambda tensor: tensor.name)


def reused_row(nest: Nest, name: str, shared: int) -> int:
    """Of a stage's first `shared` axes, the last along which the products that lead to it reuse their panels."""

    def reuse(axis: int) -> int:
        places = following(nest, name, axis).items()
        return sum(place in roles.rows[-1:] for x, place in places if (roles := product_of(nest[x].stage)))

    return max(reversed(range(shared)), key=reuse)


def address_of(read: Read) -> Index:
    return flatten(read.indices, row_major_strides(tensor_of(read).shape))


def stride_of(address: Index, axis: Axis) -> int:
    """The estimated distance, in elements, between the addresses at neighbouring points of an axis."""
    stride = address.stride(axis)
    return IRREGULAR if stride is None else abs(estimate(stride))


def extents_of(stage: Stage) -> list[int]:
    return [max(estimate(axis.extent), 1) for axis in stage.all_axes]


def depth_of(stage: Stage) -> int:
    """The estimated number of terms in each of a reduction's results."""
    return prod(extents_of(stage)[stage.rank :])


def parts(extent: int, size: int) -> int:
    return -(-extent // size)


def even_size(extent: int, most: int, unit: int = 1) -> int:
    """The smallest multiple of `unit` that covers the extent in as few tiles as `most` does."""
    return parts(parts(extent, parts(extent, max(most // unit, 1) * unit)), unit) * unit
