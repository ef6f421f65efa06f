"""Turns a body, at one point of its loops, into a loop-IR value: reads become loads, and `When` masks them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Self

from einfuse._expr import build
from einfuse._expr.build import TRUE, apply
from einfuse._expr.index import ONE, ZERO, Index, Var, is_within
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Lookup
from einfuse._loops.ir import Checked, Lane
from einfuse._lower.storage import Storages


class Values(Mapper):
    """Loads and checks happen only where `guard` holds. Of the active lanes, only those where `tail` holds exist."""

    guard: Expr = TRUE
    tail: Expr = TRUE

    def __init__(self, point: Mapping[Var, Index], storages: Storages, lane: Lane | None = None) -> None:
        super().__init__(point)
        self.storages, self.lane = storages, lane

    @property
    def live(self) -> Expr:
        """Which of all the lanes exist."""
        if self.lane is None:
            return TRUE
        return apply("and", self.tail, build.less(self.lane.whole.index, self.lane.active))

    def when(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        sides = self._where(condition).expr(then), self._where(apply("not", condition)).expr(otherwise)
        return build.select(condition, *sides)

    def _where(self, condition: Expr) -> Self:
        inner = copy.copy(self)
        inner.guard, inner._exprs, inner._atoms = apply("and", self.guard, condition), {}, {}
        return inner

    def lookup(self, atom: Lookup) -> Index:
        value, extent = self.expr(atom.value), self.index(atom.extent)
        index = build.to_index(value)
        if index is not None and is_within(index, extent):
            return index
        varies = self.lane in value.vars or self.lane in self.guard.vars
        mask = apply("and", self.guard, self.live) if varies else self.guard
        # An empty axis has no index. Claiming a range keeps the simplifier from dropping the check.
        return Lookup(Checked(value, extent, mask), ONE + 1 if extent is ZERO else extent).index
