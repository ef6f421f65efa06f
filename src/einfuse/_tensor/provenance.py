"""How constants came to be. It is kept only when a module has several targets, which then share what they can."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from einfuse._tensor.ir import Constant, Stage, Tensor

Recipe = tuple[Constant | Stage, Mapping[Tensor, Constant]]  # a constant, or a stage whose flat operands are these


@dataclass
class Provenance:
    """`blocks` has, for each block of weights in the order of their making, the recipe at each offset."""

    folds: dict[Constant, Stage] = field(default_factory=dict)
    blocks: list[dict[int, Recipe]] = field(default_factory=list)


_current = ContextVar[Provenance | None]("provenance", default=None)


@contextmanager
def recording() -> Iterator[Provenance]:
    token = _current.set(provenance := Provenance())
    try:
        yield provenance
    finally:
        _current.reset(token)


def derived(constant: Constant, stage: Stage) -> Constant:
    """The constant, which is the value of a stage over other constants."""
    if provenance := _current.get():
        provenance.folds[constant] = stage
    return constant


def note_block(recipes: dict[int, Recipe]) -> None:
    if provenance := _current.get():
        provenance.blocks.append(recipes)
