"""The state that operators share while a program is built: who is building, and what is known about sizes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.guard import Guard
from einfuse._expr.index import LARGEST_SIZE, Index, IndexLike, Size, Var, as_index, is_nonneg, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.equalities import AllEqual, Equalities, hinted_pairs
from einfuse._tensor import ir
from einfuse._tensor.control import comes_from_host, sizes_used
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Input, Measure, Output, Program, Reducer, Shape, Stage, Tensor, ancestors
from einfuse._tensor.limits import check_limits
from einfuse._tensor.patterns import points

_LONGEST_EVALUATION = 1 << 28  # points, in the interpreter


class Builder:
    """Makes stages and collects guards. A front end sets `origin` to the source node that it is translating.

    `hints` has the name that the model gives to each of some sizes. One that `is_probe` may raise `AllEqual`.
    """

    def __init__(self, hints: Mapping[Var, Index] | None = None, is_probe: bool = False) -> None:
        self.origin, self.hints, self._is_probe = "", hints or {}, is_probe
        self.decided: dict[Index, int] = {}  # conditions whose value holds for all that is now being built
        self.ranks: dict[Tensor, Index] = {}  # of results that have only their last so many axes
        self.equalities = Equalities()
        self.broadcasts: dict[Index, frozenset[Index]] = {}  # for an extent, the others known to be it or 1
        self.memo: dict[Hashable, Any] = {}  # what must not be made twice, since its sizes would differ in name
        self.measures: list[Measure] = []
        self._guards: dict[Index, Guard] = {}
        self._is_fed: dict[Tensor, bool] = {}
        self._arrays: dict[Tensor, Array | None] = {}

    def compute(self, name: str, shape: Iterable[IndexLike], body: Callable[[Shape], Expr]) -> Stage:
        """`out[i] = body(i)`."""
        return self._signed(ir.compute(name, self.resolve(shape), body))

    def reduce(
        self,
        name: str,
        shape: Iterable[IndexLike],
        over: Iterable[IndexLike],
        reducer: Reducer,
        body: Callable[[Shape, Shape], Expr],
    ) -> Stage:
        """`out[i]` = `reducer` over all `k` in the box `over` of `body(i, k)`."""
        return self._signed(ir.reduce(name, self.resolve(shape), self.resolve(over), reducer, body))

    def _signed(self, stage: Stage) -> Stage:
        check_limits(stage)
        if self.origin:
            stage.origins = (self.origin,)
        return stage

    def resolve(self, extents: Iterable[IndexLike]) -> Shape:
        """The simplest known spelling of each extent."""
        return tuple([self.equalities.resolve(as_index(extent)) for extent in extents])

    def require(self, nonneg: IndexLike, message: str, *shown: IndexLike) -> None:
        """Insist that `nonneg >= 0`: now if that can be decided, else at each call. Each `{}` takes one of `shown`."""
        (nonneg,) = self.resolve([nonneg])
        if is_nonneg(nonneg):
            return
        if is_nonneg(-1 - nonneg):
            raise ProgramError(message.format(*shown))
        where = f"{self.origin}: " if self.origin else ""
        self._guards.setdefault(nonneg, Guard(nonneg, where + message, tuple(map(as_index, shown))))

    def equate(self, a: IndexLike, b: IndexLike, message: str) -> Index:
        """Insist that two extents, which fill the two `{}` of `message`, are equal; return the simpler."""
        a, b = self.resolve([a, b])
        if a is b:
            return a
        for pair in hinted_pairs(a, b, self.hints):
            self._equate(*pair, message, (a, b))
        simpler = self._equate(self.equalities.resolve(a), self.equalities.resolve(b), message, (a, b))
        if self._is_probe and len({(x, *self.resolve([y.index])) for y, x in self.hints.items()}) == len(
            {*self.hints.values()}
        ):
            raise AllEqual
        return simpler

    def _equate(self, a: Index, b: Index, message: str, shown: tuple[Index, Index]) -> Index:
        if a is b:
            return a
        self.require(a - b, message, *shown)
        self.require(b - a, message, *shown)
        return self.equalities.add(a, b)

    def equate_shapes(self, a: Sequence[IndexLike], b: Sequence[IndexLike], what: str) -> Shape:
        if len(a) != len(b):
            raise ProgramError(f"{what} must have one rank, but their shapes are {list(a)} and {list(b)}")
        message = f"{what} must have equal extents, but have {{}} and {{}}"
        return tuple(self.equate(m, n, message) for m, n in zip(a, b, strict=True))

    def depends_on_data(self, tensor: Tensor) -> bool:
        known = self._is_fed
        for x in ancestors([tensor], lambda x: x in known or comes_from_host(x)):
            if x not in known:
                known[x] = comes_from_host(x) or any(known[operand] for operand in x.operands)
        return known[tensor]

    def constant(self, tensor: Tensor) -> Array | None:
        """The elements, unless they depend on data or on sizes, or are too many to compute now."""
        if self.depends_on_data(tensor):
            return None
        for x in ancestors([tensor], self._arrays.__contains__):
            if x not in self._arrays:
                known = {operand: array for operand in x.operands if (array := self._arrays[operand]) is not None}
                is_long = isinstance(x, Stage) and points(x).hi > _LONGEST_EVALUATION
                is_unknown = len(known) < len(x.operands) or sizes_used(x) or is_long
                self._arrays[x] = None if is_unknown else evaluate(x, known, {})
        return self._arrays[tensor]

    def new_size(self) -> Size:
        size = Size(f"#{len(self.equalities.ages) + 1}")
        self.equalities.ages[size] = len(self.equalities.ages) + 1
        return size

    def measure(self, value: Expr) -> Index:
        """`max(value, 0)` as a size. Unless it is known sooner, the host reads it when the run gets that far."""
        value = build.cast(value, DType.INT64)
        if (index := build.to_index(value)) is not None and not index.lookups:
            return maximum(index, 0)
        if value not in self.memo:
            cell = self.compute("size", [], lambda _: build.apply("min", build.apply("max", value, 0), LARGEST_SIZE))
            if (array := self.constant(cell)) is not None:
                return as_index(array.item())
            self.measures.append(Measure(self.new_size(), cell))
            self.memo[value] = self.measures[-1].size.index
        return self.resolve([self.memo[value]])[0]

    def insist(self, condition: Expr, message: str) -> None:
        """Like `require`, for a fact that may depend on data."""
        self.require(-self.measure(build.apply("not", condition)), message)

    @contextmanager
    def nested(self) -> Iterator[None]:
        """For building a body, which may never run: what is required and learnt there stays there."""
        outer = self.origin, self.equalities, self.broadcasts, self.memo, self.measures, self._guards
        self.equalities, self.broadcasts, self.memo = self.equalities.copy(), dict(self.broadcasts), dict(self.memo)
        decided, is_probe = self.decided, self._is_probe
        self.measures, self._guards, self.decided, self._is_probe = [], {}, dict(decided), False
        try:
            yield
        finally:
            self.origin, self.equalities, self.broadcasts, self.memo, self.measures, self._guards = outer
            self.decided, self._is_probe = decided, is_probe

    def draft(self, inputs: Iterable[Input], outputs: Mapping[str, Tensor]) -> Program:
        results = [Output(name, tensor.shape, tensor) for name, tensor in outputs.items()]
        return Program(tuple(inputs), tuple(results), tuple(self._guards.values()), tuple(self.measures))

    def program(self, inputs: Iterable[Input], outputs: Mapping[str, Tensor]) -> Program:
        """The finished program, with what was learnt late applied to the stages that were made early."""
        draft = self.draft(inputs, outputs)
        ranked = tuple(replace(output, rank=self.ranks.get(output.tensor)) for output in draft.outputs)
        return self.equalities.apply(replace(draft, outputs=ranked))


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that does not."""
    if not -rank <= axis < rank:
        raise ProgramError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) != len(found):
        raise ProgramError(f"axes {found} name one axis twice")
    return found


def check_rank(tensor: Tensor, least: int, most: int | None = None) -> None:
    if tensor.rank < least or (most is not None and tensor.rank > most):
        wanted = f"at least {least}" if most is None else str(least) if most == least else f"{least} to {most}"
        raise ProgramError(f"an operand of shape {list(tensor.shape)} must have {wanted} axes")


def replaced(indices: Sequence[Index], axis: int, *new: IndexLike) -> Shape:
    """`indices` with the one at `axis` replaced by any number of others."""
    return (*indices[:axis], *map(as_index, new), *indices[axis + 1 :])


def clamp(index: IndexLike, low: IndexLike, high: IndexLike) -> Index:
    return minimum(maximum(index, low), high)


def is_positive(index: Index) -> Index:
    """1 where `index > 0`, else 0."""
    return clamp(index, 0, 1)
