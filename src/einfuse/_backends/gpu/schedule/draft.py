"""The steps so far for a GPU, and the choices that led to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from einfuse._backends.script import Draft
from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ZERO, Axis, Index, IndexLike, Size, Var
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source, reads_in
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Annotate, Fuse, Pragma, Reorder, Split
from einfuse._target.gpu import Gpu
from einfuse._tensor.ir import flatten, row_major_strides, tensor_of
from einfuse._tensor.kernel import Kernel
from einfuse._tensor.patterns import TYPICAL_SIZE, estimate

Option = TypeVar("Option")
Choices = Mapping[tuple[str, str], Any]  # by stage and topic
Threads = tuple[int, int]  # along y and x
_WIDEST_ACCESS = 16


class GpuDraft(Draft):
    """The stages in `inlined` are substituted last, so that copies into shared memory take them in."""

    def __init__(self, kernel: Kernel, gpu: Gpu, given: Choices) -> None:
        super().__init__(kernel)
        self.gpu, self.given = gpu, given
        self.asked: dict[tuple[str, str], Sequence[Any]] = {}
        self.inlined: list[str] = []

    def choose(self, stage: str, topic: str, options: Sequence[Option], default: Option) -> Option:
        self.asked[stage, topic] = options
        answer: Option = self.given.get((stage, topic), default)
        return answer if answer in options else default

    def attempt(self, rule: Callable[[], object]) -> bool:
        """Whether the rule applied. If it did not, its steps are taken back."""
        nest, count = self.nest, len(self.steps)
        try:
            return rule() is not False
        except ScheduleError:
            self.nest, self.steps = nest, self.steps[:count]
            return False

    def loop_names(self, name: str, axes: Sequence[int]) -> list[str]:
        return [loop.name for axis in axes for loop in self.nest[name].loops if loop.axis == axis]

    def fused(self, name: str, loops: Sequence[str]) -> str:
        if len(loops) > 1:
            self.add(Fuse(name, tuple(loops)))
        return "_".join(loops)

    def cut(self, name: str, loops: Sequence[str], *factors: IndexLike) -> list[str]:
        """The loops as one, cut into an outer loop and one for each factor. Whole axes become one axis."""
        loop = self.fused(name, loops)
        self.add(Split(name, loop, factors))
        return [loop + "i" * level + "o" for level in range(len(factors))] + [loop + "i" * len(factors)]

    def order(self, name: str, *loops: str) -> list[str]:
        """Puts these loops innermost, and returns the others."""
        others = [loop.name for loop in self.nest[name].visible if loop.name not in loops]
        self.add(Reorder(name, (*others, *loops)))
        return others

    def mark(self, name: str, kinds: Mapping[str, Kind]) -> None:
        for loop, kind in kinds.items():
            self.add(Annotate(name, loop, kind))

    def unroll(self, name: str, steps: int) -> None:
        if loops := self.nest[name].visible:
            self.add(Pragma(name, loops[0].name, "auto_unroll_max_step", steps))

    def step_along(self, value: Expr, axis: Axis) -> int | None:
        """How far the largest read of memory in `value` moves as the axis grows from 0 to 1."""

        def expanded(source: Source, indices: tuple[Index, ...]) -> Expr:
            if source.name not in self.inlined:
                return Read(source, indices)
            stage = self.stage(source.name)
            return Mapper(dict(zip(stage.axes, indices, strict=True)), expanded).expr(stage.body)

        reads = reads_in(Mapper({}, expanded).expr(value))
        if not reads:
            return None
        main = max(
            reads, key=lambda read: (sum(isinstance(x, Axis) for x in read.vars), estimate(tensor_of(read).size))
        )
        address = flatten(main.indices, row_major_strides(tensor_of(main).shape))
        address = address.map_atoms(lambda atom: ZERO if atom.lookups else atom.index)

        def at(moved: Var | None) -> int:
            return address.evaluate(lambda var: TYPICAL_SIZE if isinstance(var, Size) else int(var is moved))

        return abs(at(axis) - at(None))


def vector_width(extent: Index, element_bytes: int, most: int = 4) -> int:
    """The longest aligned access into which a run of this extent divides."""
    widths = (width for width in (8, 4, 2) if width <= most and width * element_bytes <= _WIDEST_ACCESS)
    return next((width for width in widths if extent % width is ZERO), 1)


def power_of_two(count: float, least: int, most: int) -> int:
    """The first that is at least `count`, within the limits."""
    return min(max(1 << max(int(count) - 1, 0).bit_length(), least), most)
