"""Takes a softmax and the sum that it weights in one pass over blocks of keys, so that no row of scores is stored.

    top[i, b] = max(logit[i, b, j]);  e[i, b, j] = exp(logit[i, b, j] - top[i, b])
    carried[i, c] = scaled sum over b of (top[i, b], sum(e[i, b, j] * v[b, j, c]))

One more column of `carried` has the sum of `e` alone, by which the others are divided. Short rows are a single block.
"""

import math

from einfuse._expr import build
from einfuse._expr.build import apply
from einfuse._expr.index import ONE, Axis, Index, ceil_div, maximum, minimum, round_up
from einfuse._expr.mapper import Mapper
from einfuse._expr.pairs import LOWEST, pair, second
from einfuse._expr.scalar import Expr, Source
from einfuse._rewrite.attention.masks import Mask, mask_of
from einfuse._rewrite.attention.pattern import WeightedSoftmax, find_softmaxes
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._rewrite.tables import SHORTEST_BAND
from einfuse._tensor.elements import read_tensor
from einfuse._tensor.ir import Decide, Program, Reducer, Stage, indices_of
from einfuse._tensor.patterns import instructions

_BLOCKS_TO_REPAY = 2  # with fewer, whole rows stay near enough
_CHEAP_MASK = 8  # instructions
_KEYS_A_STEP = 16  # blocks are whole vectors long


def use_online_softmax(program: Program, keys_a_block: int, decide: Decide) -> Program:
    found = {softmax.weighted: softmax for softmax in find_softmaxes(program)}
    rewriter, denominators = Rewriter(program), dict[Stage, Form]()

    def rule(old: Stage, stage: Stage) -> Form | None:
        if (softmax := found.get(old)) is None:
            return denominators.get(old)
        keys, most = softmax.key.extent.hi, 0  # which leaves rows whole
        if keys > keys_a_block:
            default = keys_a_block * (keys > _BLOCKS_TO_REPAY * keys_a_block)
            most = decide("keys a block", [old], default, (0, keys_a_block // 2, keys_a_block))
        sums, total = _Blocks(softmax, most, rewriter).sums()
        if not softmax.is_safe:
            total = build.select(apply("eq", total, 0), math.nan, total)  # as it is for a row of -inf
        axes = softmax.denominator.axes
        own = Mapper({index.atom: axis.index for index, axis in zip(softmax.total.indices, axes, strict=True)})
        denominators[softmax.denominator] = Form(axes, own.expr(total))
        value = softmax.normalized(sums, total, rewriter.read)
        return rewriter.keep(Stage(stage.name, stage.axes, value, origins=softmax.origins))

    return rewriter.run(rule) if found else program


class _Blocks:
    """They are equal, and the last overlaps the one before, so that no read needs a guard."""

    def __init__(self, softmax: WeightedSoftmax, most: int, rewriter: Rewriter) -> None:
        self.softmax, self.rewriter, keys = softmax, rewriter, softmax.key.extent
        self.block = Axis("block", ceil_div(keys, most) if most else ONE)
        even = round_up(ceil_div(keys, maximum(self.block.extent, 1)), _KEYS_A_STEP)
        self.key = Axis("key", maximum(minimum(minimum(even, most), keys), 1) if most else keys)
        self.outer = [*softmax.rows, self.block]
        self.start = self.block.index * self.key.extent * bool(most)
        is_even = self.block.extent * self.key.extent is keys
        self.position = (
            self.start if is_even else maximum(minimum(self.start, keys - self.key.extent), 0)
        ) + self.key.index

    def sums(self) -> tuple[Expr, Expr]:
        """Of the terms times the values, and of the terms alone."""
        softmax, outer, key = self.softmax, self.outer, self.key
        mask = mask_of(softmax.logit, softmax.key) if softmax.key.extent.hi >= SHORTEST_BAND else Mask(softmax.logit)
        at_key, (seen, reached) = Mapper({softmax.key: self.position}, self._read), self._unmasked(mask)
        is_new = build.nonneg(self.position - self.start)
        logits = self._define("logits", [*outer, key], build.select(is_new, at_key.expr(mask.logit), -math.inf))
        greatest = self._define("greatest", outer, build.skippable(seen, logits), Reducer.MAX_ANY)
        top = apply("max", greatest, LOWEST)
        terms = self._define("terms", [*outer, key], apply("decay", apply("sub", logits, top)))
        total = self._define("total", outer, build.skippable(seen, terms), Reducer.SUM)
        product = build.skippable(
            seen, apply("mul", build.cast(build.cast(terms, softmax.stored), terms.dtype), at_key.expr(softmax.value))
        )
        sums = self._define("sums", [*outer, softmax.column], product, Reducer.SUM)
        if self.block.extent is ONE:
            return sums, total
        width = softmax.column.extent
        column = Axis("column", width + 1)
        value = build.when(build.less(column.index, width), Mapper({softmax.column: column.index}).expr(sums), total)
        axes, term = (*softmax.rows, column), build.skippable(reached, pair(top, value))
        carried = Form(axes, self._define("carried", list(axes), term, Reducer.SCALED_SUM))
        rows = indices_of(softmax.rows)
        return second(carried.at([*rows, softmax.column.index])), second(carried.at([*rows, width]))

    def _unmasked(self, mask: Mask) -> tuple[Expr, Expr]:
        """Where a key may be seen, and where any of a block may. Only a block's end is cut, to keep panels whole."""
        key, last = self.softmax.key, self.start + self.key.extent - 1
        falling = [claim for claim in mask.claims if (claim.stride(key) or claim).hi < 0]
        seen = (claim.substitute({key: self.position}) for claim in falling)
        reached = (claim.substitute({key: self.start if claim in falling else last}) for claim in mask.claims)
        return build.all_of(map(build.nonneg, seen)), build.all_of(map(build.nonneg, reached))

    def _define(self, part: str, axes: list[Axis], body: Expr, reducer: Reducer | None = None) -> Expr:
        over = [self.block if reducer is Reducer.SCALED_SUM else self.key] if reducer else []
        name, origins = f"{self.softmax.weighted.name}_{part}", self.softmax.origins
        return self.rewriter.define(Stage(name, axes, body, over, reducer, origins))

    def _is_mask(self, source: Source, indices: tuple[Index, ...]) -> bool:
        """Whether it is cheaply made for each row and key, and so is better made again by each head than stored."""
        is_plain = isinstance(source, Stage) and source.reducer is None and instructions(source.body) <= _CHEAP_MASK
        used = {var for index in indices for var in index.vars}
        return (
            is_plain
            and self.key in used
            and self.softmax.column not in used
            and any(axis in used and axis not in self.softmax.value.vars for axis in self.softmax.rows)
        )

    def _read(self, source: Source, indices: tuple[Index, ...]) -> Expr:
        """What is as large as the scores is computed by blocks too."""
        if source not in self.softmax.scores and (self.block.extent is ONE or not self._is_mask(source, indices)):
            return self.rewriter.read(source, indices)
        assert isinstance(source, Stage)
        over = [Axis(f"{source.name} {axis.name}", axis.extent) for axis in source.reduce_axes]
        body = Mapper(dict(zip(source.all_axes, indices + indices_of(over), strict=True)), read_tensor).expr(
            source.body
        )
        made = Stage(
            source.name,
            [*self.outer, self.key],
            Mapper({}, self._read).expr(body),
            over,
            source.reducer,
            source.origins,
        )
        return self.rewriter.define(made) if source.reducer else made.body
