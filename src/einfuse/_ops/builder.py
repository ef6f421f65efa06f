"""The state that operators share while a program is built: who is building, and what is known about sizes."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from einfuse._base.errors import ProgramError
from einfuse._expr.guard import Guard
from einfuse._expr.index import Index, IndexLike, as_index, is_nonneg, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.equalities import Equalities
from einfuse._tensor import ir
from einfuse._tensor.ir import Input, Output, Program, Reducer, Shape, Stage, Tensor


class Builder:
    """Makes stages and collects guards. A front end sets `origin` to the source node that it is translating."""

    def __init__(self) -> None:
        self.origin = ""
        self.equalities = Equalities()
        self.broadcasts: dict[Index, frozenset[Index]] = {}  # for an extent, the others known to be it or 1
        self._guards: dict[Index, Guard] = {}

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
        self.require(a - b, message, a, b)
        self.require(b - a, message, a, b)
        return self.equalities.add(a, b)

    def equate_shapes(self, a: Sequence[IndexLike], b: Sequence[IndexLike], what: str) -> Shape:
        if len(a) != len(b):
            raise ProgramError(f"{what} must have one rank, but their shapes are {list(a)} and {list(b)}")
        message = f"{what} must have equal extents, but have {{}} and {{}}"
        return tuple(self.equate(m, n, message) for m, n in zip(a, b, strict=True))

    def program(self, inputs: Iterable[Input], outputs: Mapping[str, Tensor]) -> Program:
        """The finished program, with what was learnt late applied to the stages that were made early."""
        tensors = self.equalities.apply(list(outputs.values()))
        results = [Output(name, tensor.shape, tensor) for name, tensor in zip(outputs, tensors, strict=True)]
        return Program(tuple(inputs), tuple(results), tuple(self._guards.values()))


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
