"""`numpy.einsum`, as the cheapest series of contractions of two operands."""

import functools
import re
from collections.abc import Mapping, Sequence

from einfuse._base.errors import ProgramError
from einfuse._cost.paths import best_path
from einfuse._expr.index import ONE, Index
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import broadcast_shapes, subscripts
from einfuse._ops.builder import Builder
from einfuse._ops.scalars import mul
from einfuse._tensor.ir import Reducer, Shape, Tensor
from einfuse._tensor.patterns import estimate

_Label = str | int  # a letter, or an axis of the ellipsis counted from its end
_Operand = tuple[Tensor, list[_Label]]
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(term: str, rank: int) -> list[_Label]:
    parts = _TERM.fullmatch(term)
    if parts is None:
        raise ProgramError(f"{term!r} is not a term of an equation")
    unnamed = rank - len(parts[1]) - len(parts[3])
    if unnamed < 0 or (unnamed and not parts[2]):
        raise ProgramError(f"term {term!r} does not suit an operand of {rank} axes")
    return [*parts[1], *range(-unnamed, 0), *parts[3]]


def einsum(g: Builder, equation: str, tensors: Sequence[Tensor]) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise ProgramError(f"{equation!r} has {len(terms)} terms for {len(tensors)} operands")
    operands = [(tensor, _labels(term, tensor.rank)) for tensor, term in zip(tensors, terms, strict=True)]
    extents: dict[_Label, Index] = {}
    for tensor, labels in operands:
        for label, extent in zip(labels, tensor.shape, strict=True):
            known = extents.get(label, ONE)
            if isinstance(label, int) or ONE in (known, extent):
                (extents[label],) = broadcast_shapes(g, [known], [extent])
            else:
                extents[label] = g.equate(known, extent, f"axis {label} has extents {{}} and {{}}")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    unnamed = sum(isinstance(label, int) for label in extents) if "..." in right else 0
    result = _labels(right, len(right.replace("...", "")) + unnamed)
    if len(set(result)) != len(result) or not extents.keys() >= set(result):
        raise ProgramError(f"the result of {equation!r} repeats an axis, or has one that no operand has")

    estimates = {label: estimate(extent) for label, extent in extents.items()}
    for places in best_path([labels for _, labels in operands], result, estimates)[:-1]:
        taken = [operands.pop(place) for place in reversed(places)][::-1]
        wanted = {*result, *(label for _, labels in operands for label in labels)}
        kept = list(dict.fromkeys(label for _, labels in taken for label in labels if label in wanted))
        operands.append((_contract(g, taken, kept, extents), kept))
    return _contract(g, operands, result, extents)


def _contract(g: Builder, operands: Sequence[_Operand], kept: list[_Label], extents: Mapping[_Label, Index]) -> Tensor:
    summed = list(dict.fromkeys(label for _, labels in operands for label in labels if label not in kept))

    def term(i: Shape, k: Shape) -> Expr:
        at = dict(zip(kept + summed, i + k, strict=True))
        reads = [
            x[subscripts(g, x.shape, [extents[label] for label in labels], [at[label] for label in labels])]
            for x, labels in operands
        ]
        return functools.reduce(mul, reads)

    return g.reduce(
        "einsum", [extents[label] for label in kept], [extents[label] for label in summed], Reducer.SUM, term
    )
