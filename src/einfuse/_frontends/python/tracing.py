"""What is known, and what has been assumed, while `einfuse.jit` runs a function on tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from einfuse._base.errors import Error, ProgramError
from einfuse._expr.index import Index, Var, is_nonneg
from einfuse._frontends.python.places import current_place
from einfuse._frontends.python.record import Node

ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


@dataclass
class Trace:
    """Python may look at the `sizes` and `numbers` of this call. The trace then serves only calls that look alike."""

    rebind: Callable[[Any], Any]  # makes a function see tensors where it would make arrays
    sizes: dict[Var, int] = field(default_factory=dict)
    numbers: dict[Node, float] = field(default_factory=dict)
    facts: dict[Index, bool] = field(default_factory=dict)  # whether each was found to be at least 0
    pinned: set[Var] = field(default_factory=set)  # sizes that may have become extents of plain arrays
    numbers_read: set[Node] = field(default_factory=set)
    refusal: Error | None = None


class NeedsArray(ProgramError):
    """Python or NumPy asked for the value of a tensor that comes from data."""


def refused(error: Error) -> Error:
    """The error to raise. A trace keeps the first, with its place, since NumPy or the author may catch it."""
    trace = ACTIVE.get()
    if trace is not None and trace.refusal is None:
        place = current_place()
        kind = NeedsArray if isinstance(error, NeedsArray) else ProgramError
        trace.refusal = kind(f"{place.file}:{place.line}: {error}" + (place.text and f"\n    {place.text}"))
    return error


@contextmanager
def untraced() -> Iterator[None]:
    token = ACTIVE.set(None)
    try:
        yield
    finally:
        ACTIVE.reset(token)


def is_disguised() -> bool:
    """For `__class__`, which `isinstance`, `match` and `singledispatch` ask: only einfuse sees through a trace."""
    return ACTIVE.get() is not None and not str(sys._getframe(2).f_globals.get("__name__")).startswith("einfuse.")


def _trace_knowing(index: Index, use: str) -> Trace:
    trace = ACTIVE.get()
    if trace is None or not index.vars <= trace.sizes.keys():
        what = f"the size {index} is not known until the call" if trace is None else "this size comes from the data"
        raise refused(ProgramError(f"{what}, so Python cannot {use} it"))
    return trace


def decide(index: Index) -> bool:
    """Whether `index >= 0`."""
    if is_nonneg(index) or is_nonneg(-1 - index):
        return is_nonneg(index)
    trace = _trace_knowing(index, "branch on")
    return trace.facts.setdefault(index, index.evaluate(trace.sizes.__getitem__) >= 0)


def value_of(index: Index, pin: bool) -> int:
    if index.value is not None:
        return index.value
    trace = _trace_knowing(index, "count with")
    value = index.evaluate(trace.sizes.__getitem__)
    trace.facts[index - value] = trace.facts[value - index] = True
    if pin:
        trace.pinned |= index.vars
    return value
