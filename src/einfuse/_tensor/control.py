"""The tensors that are not Einstein expressions: random keys, rooms, and the results of branches and loops.

A body is a closed program. It gets tensors through its inputs, but may use any size of the programs around it. These
kinds and a program's measures are the host's work: `_build/split.py` takes them out before any other pass runs.
"""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from einfuse._base.dtypes import DType
from einfuse._expr.index import Axis, Index, IndexLike, Size, Var
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Source
from einfuse._tensor.ir import Input, Program, Scatter, Stage, Tensor, ancestors


class Key(Tensor):
    """64 random bits, new each time that the program runs. With a `seed`, every module sees the same series."""

    def __init__(self, seed: int | None) -> None:
        super().__init__("key", [], DType.UINT64)
        self.seed = seed


class Room(Tensor):
    """Memory for `length` along an axis, of which the first `kept` are those of `past`, and which has `capacity`.

    A scatter into it copies nothing. As an output, such a scatter has that length.
    """

    def __init__(self, past: Tensor, axis: int, kept: Index, length: Index, capacity: Size) -> None:
        super().__init__(past.name, (*past.shape[:axis], capacity.index, *past.shape[axis + 1 :]), past.dtype)
        self.operands, self.axis, self.kept, self.length, self.capacity = (past,), axis, kept, length, capacity


class Control(Tensor):
    """Has no elements; its results are `Outcome`s. `count` is a branch's condition, or a loop's most trips."""

    def __init__(self, name: str, count: Index, operands: Sequence[Tensor], bodies: Sequence[Program]) -> None:
        super().__init__(name, [], DType.BOOL)
        self.count, self.operands, self.bodies = count, tuple(operands), tuple(bodies)

    def __repr__(self) -> str:
        head = f"{self.name} = {type(self).__name__.lower()}({', '.join([str(self.count), *_names(self.operands)])})"
        bodies = [f"body({', '.join(_names(body.inputs))}):\n{body}" for body in self.bodies]
        return "\n".join([head, *(textwrap.indent(body, "    ") for body in bodies)])


class Branch(Control):
    """Runs its first body unless `count` is 0, and else its second. The operands are the inputs of each in turn."""


class Recurrence(Control):
    """The body maps (trip number, *states, *other operands) to (*states, *slices); the first operands start the states.

    The outcomes are the last states, and each slice of all trips, stacked. If `is_conditional`, the first state is a
    bool that ends the loop when it is false.
    """

    def __init__(
        self, name: str, trips: Index, operands: Sequence[Tensor], body: Program, states: int, is_conditional: bool
    ) -> None:
        super().__init__(name, trips, operands, [body])
        self.states, self.is_conditional = states, is_conditional


class Outcome(Tensor):
    """A result of a branch or a loop."""

    def __init__(self, control: Control, place: int, shape: Iterable[IndexLike], dtype: DType) -> None:
        super().__init__(f"{control.name}.{place}", shape, dtype)
        self.control, self.place, self.operands = control, place, (control,)


def _names(tensors: Iterable[Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def comes_from_host(tensor: Tensor) -> bool:
    return isinstance(tensor, Input | Key | Room | Outcome)


def sizes_in(items: Iterable[Index | Expr]) -> set[Size]:
    return {var for item in items for var in item.vars if isinstance(var, Size)}


def sizes_used(tensor: Tensor) -> set[Size]:
    """The sizes in the tensor's own definition."""
    match tensor:
        case Stage():
            return sizes_in([tensor.body, *(axis.extent for axis in tensor.all_axes)])
        case Scatter():
            return sizes_in([tensor.value, *tensor.position, *tensor.shape, *(axis.extent for axis in tensor.axes)])
        case Room():
            return sizes_in([tensor.kept, tensor.length, *tensor.shape])
        case Control():
            return sizes_in([tensor.count]).union(*map(free_sizes, tensor.bodies))
    return sizes_in(tensor.shape)


def guarded_sizes(program: Program) -> set[Size]:
    return sizes_in(index for guard in program.guards for index in (guard.nonneg, *guard.shown))


def free_sizes(program: Program) -> set[Size]:
    """The sizes that the program uses and does not measure."""
    used = guarded_sizes(program).union(*map(sizes_used, program.tensors))
    return used - {measure.size for measure in program.measures}


class Rebuilder:
    """Copies programs, with the tensors in `new` replaced. A subclass may respell extents too."""

    def __init__(self, new: Mapping[Tensor, Tensor]) -> None:
        self.new: dict[Source, Tensor] = dict(new.items())

    def extent(self, index: Index) -> Index:
        return index

    def mapper(self, axes: Mapping[Var, Index]) -> Mapper:
        return Mapper(axes, self.read)

    def read(self, source: Source, indices: tuple[Index, ...]) -> Expr:
        return self.new[source][indices]

    def finished(self, old: Tensor, copy: Tensor) -> Tensor:
        """What stands for `old` from now on."""
        return copy

    def program(self, old: Program) -> Program:
        roots = [*(measure.tensor for measure in old.measures), *(output.tensor for output in old.outputs)]
        for tensor in ancestors(roots, self.new.__contains__):
            if tensor not in self.new:
                self.new[tensor] = self.finished(tensor, self._rebuilt(tensor))
        outputs = [replace(x, shape=tuple(map(self.extent, x.shape)), tensor=self.new[x.tensor]) for x in old.outputs]
        measures = [replace(measure, tensor=self.new[measure.tensor]) for measure in old.measures]
        return replace(old, outputs=tuple(outputs), measures=tuple(measures))

    def _rebuilt(self, old: Tensor) -> Tensor:
        if isinstance(old, Control):
            control = copy.copy(old)
            control.operands = tuple(self.new[operand] for operand in old.operands)
            return control
        if isinstance(old, Outcome):
            parent = self.new[old.control]
            assert isinstance(parent, Control)
            return Outcome(parent, old.place, old.shape, old.dtype)
        if not isinstance(old, Stage | Scatter):
            return old
        before = old.all_axes if isinstance(old, Stage) else old.axes
        axes = [Axis(axis.name, self.extent(axis.extent)) for axis in before]
        mapper = self.mapper({a: b.index for a, b in zip(before, axes, strict=True) if a is not b})
        if isinstance(old, Stage):
            return Stage(old.name, axes[: old.rank], mapper.expr(old.body), axes[old.rank :], old.reducer, old.origins)
        position = [mapper.index(index) for index in old.position]
        return Scatter(old.name, self.new[old.base], axes, position, mapper.expr(old.value), old.reducer)
