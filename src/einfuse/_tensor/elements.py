"""Evaluates single elements symbolically, which is how front ends learn what arithmetic on shapes comes to."""

from collections.abc import Callable

from einfuse._expr.index import Index, Var, as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source
from einfuse._tensor.ir import Stage, Tensor

_LONGEST_UNROLLED_REDUCTION = 64


def read_tensor(source: Source, indices: tuple[Index, ...]) -> Expr:
    """The rule for `Mapper` that keeps reads as they are, but folds those of constants at known positions."""
    assert isinstance(source, Tensor)
    return source[indices]


class Elements:
    """Remembers the elements that it has evaluated, so a long chain of shape arithmetic is walked once."""

    def __init__(self, is_opaque: Callable[[Stage], bool]) -> None:
        self._is_opaque = is_opaque
        self._known: dict[Read, Expr] = {}

    def at(self, tensor: Tensor, position: tuple[Index, ...]) -> Expr:
        """The element as an expression. If its `sources` is empty, it depends on sizes alone."""
        wanted = Read(tensor, position)
        pending = [wanted]
        while pending:
            missing: list[Read] = []
            value = self._expand(pending[-1], missing)
            if missing:
                pending += missing
            else:
                self._known[pending.pop()] = value
        return self._known[wanted]

    def _expand(self, read: Read, missing: list[Read]) -> Expr:
        """`read` in terms of known elements; those that must be evaluated first are added to `missing`."""

        def known(source: Source, indices: tuple[Index, ...]) -> Expr:
            inner = Read(source, indices)
            if inner not in self._known:
                missing.append(inner)
            return self._known.get(inner, inner)

        stage = read.source
        if not isinstance(stage, Stage) or self._is_opaque(stage):
            return read_tensor(stage, read.indices)
        points: list[dict[Var, Index]] = [dict(zip(stage.axes, read.indices, strict=True))]
        for axis in stage.reduce_axes:
            if axis.extent.value is None or len(points) * axis.extent.value > _LONGEST_UNROLLED_REDUCTION:
                return read
            points = [point | {axis: as_index(step)} for point in points for step in range(axis.extent.value)]
        terms = [Mapper(point, known).expr(stage.body) for point in points]
        if stage.reducer is None:
            return terms[0]
        total = terms[0] if terms else stage.reducer.identity(stage.dtype)
        for term in terms[1:]:
            total = stage.reducer.combine(total, term)
        return total
