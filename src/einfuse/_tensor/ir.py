"""Tensors and programs. Nodes are immutable and compared by identity; names only affect printing.

    Tensor  = Input | Constant | Stage | Scatter                     and the kinds in `control.py`
    Stage   : out[axes] = body                       or  reducer over reduce_axes of body
    Scatter : out = base; out[position] = value      for every point of axes, in order

Every read of a stage is in range wherever it is evaluated: by proof, by a `When` that guards it, by a `Lookup` that
checks it, or by one of the program's `guards`.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import CompilerError
from einfuse._expr import build, pairs
from einfuse._expr.guard import Guard
from einfuse._expr.index import ONE, ZERO, Axis, Index, IndexLike, Size, as_index, product, recombine
from einfuse._expr.scalar import Expr, Read, reads_in

Shape = tuple[Index, ...]
_serials = itertools.count()


class Reducer(enum.Enum):
    """How a reduction combines its terms. A member's value names the scalar operator; order is unspecified."""

    SUM = "add"
    PRODUCT = "mul"
    MAX = "max"
    MIN = "min"
    MAX_ANY = "max_any"
    ALL = "and"
    ANY = "or"
    SCALED_SUM = "add_scaled"  # of pairs, as `_expr.pairs` defines it

    def identity(self, dtype: DType) -> Expr:
        if self is Reducer.SCALED_SUM:
            return pairs.pair(pairs.LOWEST, build.const(0, DType.FLOAT32))
        if self in (Reducer.MAX, Reducer.MAX_ANY, Reducer.MIN):
            return build.const(dtype.highest if self is Reducer.MIN else dtype.lowest, dtype)
        return build.const(self in (Reducer.PRODUCT, Reducer.ALL), dtype)

    def combine(self, a: Expr, b: Expr) -> Expr:
        return pairs.add_scaled(a, b) if self is Reducer.SCALED_SUM else build.apply(self.value, a, b)


class Tensor:
    """An array of `shape` and `dtype`. Subscripting gives the expression that reads one element."""

    constant = False  # whether its elements are known at compile time

    def __init__(self, name: str, shape: Iterable[IndexLike], dtype: DType) -> None:
        self.name, self.dtype, self.serial = name, dtype, next(_serials)
        self.shape: Shape = tuple(map(as_index, shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def reads(self) -> Sequence[Read]:
        return ()

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """The tensors that this one is computed from, in order of first use."""
        return tuple(dict.fromkeys(map(tensor_of, self.reads)))

    def __getitem__(self, indices: IndexLike | Sequence[IndexLike]) -> Expr:
        position = tuple(map(as_index, indices if isinstance(indices, Sequence) else [indices]))
        if len(position) != self.rank:
            raise CompilerError(f"{self.name} has {self.rank} axes, but is read with {len(position)}")
        return Read(self, position)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Input(Tensor):
    """A feed. Each `Size` of a program that is not measured stands alone as an extent of some feed."""


class Reserve(Input):
    """A feed with room to grow. A scatter into it copies nothing, and writes only what no earlier run has."""


class Constant(Tensor):
    """Known at compile time. The array is never written to, and may be a strided view."""

    constant = True

    def __init__(self, name: str, array: Array) -> None:
        super().__init__(name, array.shape, DType.of(array.dtype))
        self.array = array

    def __getitem__(self, indices: IndexLike | Sequence[IndexLike]) -> Expr:
        read = super().__getitem__(indices)
        if self.size is ONE:
            return build.const(self.array.item(), self.dtype)
        known = [
            i.lo for i, n in zip(read.indices, self.shape, strict=True) if i.value is not None and 0 <= i.lo < n.hi
        ]
        return build.const(self.array[tuple(known)].item(), self.dtype) if len(known) == self.rank else read


class Deferred(Constant):
    """A constant that `fill` writes into zeros, so that weights can be made straight in a module's block."""

    def __init__(self, name: str, shape: Sequence[int], dtype: DType, fill: Callable[[Array], None]) -> None:
        Tensor.__init__(self, name, shape, dtype)
        self.fill = fill

    @cached_property
    def array(self) -> Array:  # type: ignore[override]
        self.fill(array := np.zeros([extent.hi for extent in self.shape], self.dtype.numpy))
        return array


class Stage(Tensor):
    """An Einstein expression. `origins` names the source nodes that it came from."""

    def __init__(
        self,
        name: str,
        axes: Sequence[Axis],
        body: Expr,
        reduce_axes: Sequence[Axis] = (),
        reducer: Reducer | None = None,
        origins: Sequence[str] = (),
    ) -> None:
        super().__init__(name, (axis.extent for axis in axes), body.dtype)
        self.axes, self.body, self.reduce_axes = tuple(axes), body, tuple(reduce_axes)
        self.reducer = reducer if reduce_axes else None
        self.origins = tuple(origins) or (name,)

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.reduce_axes

    @cached_property
    def reads(self) -> Sequence[Read]:
        return reads_in(self.body)

    def with_body(self, body: Expr) -> Stage:
        if body is self.body:
            return self
        return Stage(self.name, self.axes, body, self.reduce_axes, self.reducer, self.origins)

    def __repr__(self) -> str:
        over = f"{self.reducer.name.lower()} of " if self.reducer else ""
        where = ", ".join(f"{axis} in {axis.extent}" for axis in self.all_axes)
        return f"{self.name}[{', '.join(map(str, self.axes))}] = {over}{self.body}" + (where and f" where {where}")


class Scatter(Tensor):
    """A copy of `base` in which `value` is stored at `position`, or combined there, for each point of `axes`."""

    def __init__(
        self,
        name: str,
        base: Tensor,
        axes: Sequence[Axis],
        position: Sequence[Index],
        value: Expr,
        reducer: Reducer | None = None,
    ) -> None:
        super().__init__(name, base.shape, base.dtype)
        self.base, self.axes, self.position = base, tuple(axes), tuple(position)
        self.value, self.reducer = value, reducer

    @cached_property
    def reads(self) -> Sequence[Read]:
        """The element of `base` at `position` counts as read."""
        return list(dict.fromkeys(reads_in(Read(self.base, self.position)) + reads_in(self.value)))

    def __repr__(self) -> str:
        store = f"{self.reducer.name.lower()} with" if self.reducer else "="
        where = ", ".join(f"{axis} in {axis.extent}" for axis in self.axes)
        return f"{self.name} = {self.base.name}; {self.name}{list(self.position)} {store} {self.value} where {where}"


@dataclass(frozen=True)
class Output:
    """A result. `tensor` holds its elements in row-major order, though rewriting may give it another shape.

    If a branch decides its `rank`, it has only the last so many axes of `shape`, and the others are 1.
    """

    name: str
    shape: Shape
    tensor: Tensor
    rank: Index | None = None


@dataclass(frozen=True)
class Measure:
    """A size that is learnt during the run: the extent of `tensor` along `axis`, or else its one int64 element."""

    size: Size
    tensor: Tensor
    axis: int | None = None

    def __repr__(self) -> str:
        return f"size {self.size} = " + f"axis {self.axis} of " * (self.axis is not None) + self.tensor.name


@dataclass(frozen=True)
class Program:
    """What a front end produces. `guards` are the facts about sizes that each call must satisfy.

    Each of `measures` depends only on those before it. For a piece of a larger program, `checked` are the guards that
    have held before it runs.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    guards: tuple[Guard, ...] = ()
    measures: tuple[Measure, ...] = ()
    checked: tuple[Guard, ...] = ()

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All that the outputs need, each after its operands."""
        return ancestors([*(m.tensor for m in self.measures), *(output.tensor for output in self.outputs)])

    def __repr__(self) -> str:
        results = [f"output {output.name} = {output.tensor.name}" for output in self.outputs]
        return "\n".join([*map(repr, self.tensors), *map(repr, self.measures), *results])


# Lets a search or a record overrule a pass: given a topic, the stages, the pass's own answer and the possible ones.
Decide = Callable[[str, Sequence[Stage], int, tuple[int, ...]], int]


def tensor_of(read: Read) -> Tensor:
    assert isinstance(read.source, Tensor)
    return read.source


def ancestors(roots: Iterable[Tensor], is_given: Callable[[Tensor], bool] | None = None) -> list[Tensor]:
    """`roots` and all that they are computed from, each after its operands. One that `is_given` is not looked into."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            if is_given is None or not is_given(tensor):
                stack += [(operand, False) for operand in reversed(tensor.operands)]
    return order


def make_axes(extents: Iterable[IndexLike], prefix: str = "i") -> tuple[Axis, ...]:
    """Axes named by position, so that stages that compute the same thing have the same body."""
    return tuple(Axis(f"{prefix}{place}", as_index(extent)) for place, extent in enumerate(extents))


def indices_of(axes: Iterable[Axis]) -> tuple[Index, ...]:
    return tuple(axis.index for axis in axes)


def row_major_strides(shape: Sequence[Index]) -> Shape:
    strides = [ONE]
    for extent in reversed(shape):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides[:-1]))


def flatten(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    """The address of an element."""
    return recombine(sum((index * stride for index, stride in zip(indices, strides, strict=True)), ZERO))


def compute(name: str, shape: Iterable[IndexLike], body: Callable[[Shape], Expr]) -> Stage:
    """`out[i] = body(i)`, where `i` is a tuple of indices."""
    axes = make_axes(shape)
    return Stage(name, axes, body(indices_of(axes)))


def reduce(
    name: str,
    shape: Iterable[IndexLike],
    over: Iterable[IndexLike],
    reducer: Reducer,
    body: Callable[[Shape, Shape], Expr],
) -> Stage:
    """`out[i]` = `reducer` over all `k` in the box `over` of `body(i, k)`."""
    axes, reduce_axes = make_axes(shape), make_axes(over, "k")
    return Stage(name, axes, body(indices_of(axes), indices_of(reduce_axes)), reduce_axes, reducer)
