"""NumPy's broadcasting over symbolic extents, any of which may turn out to be 1."""

from collections.abc import Callable, Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Index, IndexLike, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder, is_positive
from einfuse._tensor.ir import Shape, Tensor

_MISMATCH = "cannot broadcast an extent of {} with one of {}"
_TYPICAL_SIZES = (2, 24, 5040)


def broadcast_shapes(g: Builder, *shapes: Sequence[IndexLike]) -> Shape:
    result = [ONE] * max(map(len, shapes))
    for shape in shapes:
        for place, extent in enumerate(shape, len(result) - len(shape)):
            result[place] = _broadcast_extents(g, *g.resolve([result[place], extent]))
    return g.resolve(result)


def _broadcast_extents(g: Builder, a: Index, b: Index) -> Index:
    if a is b or b is ONE:
        return a
    if a is ONE:
        return b
    under_a, under_b = (g.broadcasts.get(extent, frozenset()) | {extent} for extent in (a, b))
    if b in under_a or a in under_b:
        return a if b in under_a else b
    if not (_may_be_one(a) or _may_be_one(b)) or _meant_to_be_equal(g, a, b):
        return g.equate(a, b, _MISMATCH)
    if not _may_be_one(a) or b is minimum(a, 1):
        result = a
    elif not _may_be_one(b) or a is minimum(b, 1):
        result = b
    else:
        result = maximum(a, b) * minimum(minimum(a, b), 1)  # 0 wins over 1
    for extent in (a, b):
        _require_one_or(g, extent, result, (a, b))
    g.broadcasts[result] = g.broadcasts.get(result, frozenset()) | under_a | under_b
    return result


def _may_be_one(extent: Index) -> bool:
    is_multiple = len(extent.all_terms) == 1 and abs(extent.all_terms[0][1]) > 1
    return extent.lo <= 1 <= extent.hi and not is_multiple


def _meant_to_be_equal(g: Builder, a: Index, b: Index) -> bool:
    """Two functions of sizes of the same names that usually agree: `n` and `min(n, 512)`, or the halves of `n`."""
    a, b = a.substitute(g.hints), b.substitute(g.hints)
    if a.vars != b.vars:
        return False
    sizes = sorted(a.vars, key=lambda size: size.key)
    samples = [{size: base * place for place, size in enumerate(sizes, 1)} for base in _TYPICAL_SIZES]
    return any(a.evaluate(sample.__getitem__) == b.evaluate(sample.__getitem__) > 1 for sample in samples)


def _require_one_or(g: Builder, extent: Index, wanted: Index, shown: tuple[Index, Index]) -> None:
    if extent is not wanted:
        distance = minimum(maximum(extent - 1, 1 - extent), maximum(extent - wanted, wanted - extent))
        g.require(-distance, _MISMATCH, *shown)


def check_broadcasts_to(g: Builder, shape: Sequence[Index], target: Sequence[Index]) -> None:
    """Insist that `shape` broadcasts to `target` without widening it."""
    if len(shape) > len(target):
        raise ProgramError(f"cannot broadcast shape {list(shape)} to {list(target)}")
    for extent, wanted in zip(g.resolve(reversed(shape)), g.resolve(reversed(target)), strict=False):
        if not _may_be_one(extent) or _meant_to_be_equal(g, extent, wanted):
            g.equate(extent, wanted, _MISMATCH)
        else:
            _require_one_or(g, extent, wanted, (extent, wanted))


def subscripts(g: Builder, shape: Sequence[Index], full: Sequence[Index], position: Sequence[Index]) -> Shape:
    """Where a tensor of `shape`, once broadcast to `full`, holds the element at `position`."""
    skipped = len(full) - len(shape)
    return tuple(
        index if extent is wanted else ZERO if extent is ONE else index * is_positive(extent - 1)
        for extent, wanted, index in zip(g.resolve(shape), g.resolve(full[skipped:]), position[skipped:], strict=True)
    )


def _mapped(g: Builder, name: str, shape: Shape, function: Callable[..., Expr], operands: Sequence[Tensor]) -> Tensor:
    return g.compute(name, shape, lambda i: function(*(x[subscripts(g, x.shape, shape, i)] for x in operands)))


def elementwise(g: Builder, name: str, function: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """`function` of the operands' elements, after broadcasting them together."""
    return _mapped(g, name, broadcast_shapes(g, *(x.shape for x in operands)), function, operands)


def elementwise_onto(g: Builder, name: str, function: Callable[..., Expr], x: Tensor, *others: Tensor) -> Tensor:
    """Like `elementwise`, but the result has the shape of `x`."""
    for other in others:
        check_broadcasts_to(g, other.shape, x.shape)
    return _mapped(g, name, x.shape, function, (x, *others))


def apply(g: Builder, operator: str, *operands: Tensor) -> Tensor:
    """One of the scalar operators, on each element."""
    return elementwise(g, operator, lambda *values: build.apply(operator, *values), *operands)


def cast(g: Builder, x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else g.compute("cast", x.shape, lambda i: build.cast(x[i], dtype))


def widen(g: Builder, x: Tensor) -> Tensor:
    """`x` in the type that arithmetic on it is done in."""
    return cast(g, x, x.dtype.accumulator)


def expand(g: Builder, x: Tensor, shape: Sequence[IndexLike]) -> Tensor:
    """`x` broadcast together with `shape`."""
    for extent in shape:
        g.require(extent, "cannot expand to an extent of {}", extent)
    return _mapped(g, "expand", broadcast_shapes(g, x.shape, shape), lambda value: value, [x])
