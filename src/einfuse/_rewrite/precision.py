"""Gives float32 sums of products to a unit for bfloat16, as far as the precision permits and where that is faster.

    medium:  sum(x * w)  ->  sum(round(x) * round(w)), which is exact if they were bfloat16 to begin with
    high:    sum(x * w)  ->  sum(low(x) * high(w) + high(x) * high(w) + high(x) * low(w))

Without such a unit, `medium` only stores weights narrow, where fetching them takes longer than using them.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import xxhash

from einfuse._base.dtypes import DType
from einfuse._base.precision import Precision
from einfuse._cost.cycles import arithmetic_cycles, balance, overlapped, product_cycles, transfer_cycles
from einfuse._cost.units import unit_cycles
from einfuse._expr import build
from einfuse._expr.build import apply, cast, conjuncts
from einfuse._expr.index import Axis, Index, ceil_div
from einfuse._expr.scalar import Const, Expr, Op, Read, When, reads_in
from einfuse._rewrite.affine import inlined
from einfuse._rewrite.dots import padded_to_words, word_of
from einfuse._rewrite.integers import over_own_axes
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._rewrite.winograd import share_left
from einfuse._target.gpu import AnyTarget
from einfuse._target.units import Accumulators, Unit
from einfuse._tensor.contraction import Contraction, contraction_of, is_constant, unwidened
from einfuse._tensor.ir import Constant, Decide, Program, Reducer, Stage
from einfuse._tensor.patterns import estimate

TOPIC = "precision"
_BF16, _F32 = DType.BFLOAT16, DType.FLOAT32
_LARGEST = float.fromhex("0x1.fep127")  # bfloat16
_WORTHWHILE = 0.7  # of the float32 time; a smaller gain is not worth the error, or sure to be one
_INSTRUCTIONS_A_PART = 5  # for each vector that is rounded and stored
_TERMS = {Precision.MEDIUM: [(0, 0)], Precision.HIGH: [(1, 0), (0, 0), (0, 1)]}  # each shares an operand with the last
Parts = Callable[[Expr], list[Expr]]


def use_bfloat16(program: Program, target: AnyTarget, permitted: Precision, decide: Decide) -> Program:
    rewriter, units = Rewriter(program), [unit for unit in target.units if unit.operands[0] is _BF16]
    topic = functools.cache(lambda: f"{TOPIC} {_fingerprint(program)}")

    def rule(old: Stage, stage: Stage) -> Form | None:
        if (product := _Product.of(stage, rewriter)) is None:
            return None
        forms = product.on_units(units, target) if units else product.with_narrow_weights(target)
        if forms and product.is_narrow:
            return forms[max(forms)]()
        default = max((precision for precision in forms if precision <= permitted), default=Precision.HIGHEST)
        chosen = decide(topic(), [old], int(default), (0, *map(int, sorted(forms)))) if forms else 0
        return forms[Precision(chosen)]() if chosen else None

    return rewriter.run(rule)


def _fingerprint(program: Program) -> str:
    """An error budget holds for one model, so its decisions must not serve another with a product of the same shape."""
    constants = (x.array.flat[:8].tobytes() for x in program.tensors if type(x) is Constant)
    kinds = [(type(x).__name__, [extent.value for extent in x.shape]) for x in program.tensors]
    return xxhash.xxh3_64_hexdigest(b"".join([repr(kinds).encode(), *constants]))


class _Product:
    """A tile's columns will lie along the factor `weights`. `depth` is the axis of neighbouring terms."""

    def __init__(self, found: Contraction, depth: Axis, rewriter: Rewriter) -> None:
        self.found, self.stage, self.depth, self.rewriter = found, found.stage, depth, rewriter
        self.needed = build.marked(found.stage.body, "skippable")
        self.stream, self.weights = sorted(found.factors, key=lambda x: (_is_fixed(x), found.columns[-1] in x.vars))

    @staticmethod
    def of(stage: Stage, rewriter: Rewriter) -> "_Product | None":
        found = contraction_of(stage)
        if not (found and found.columns and found.factors and stage.dtype is _F32):
            return None
        if any(index.lookups for read in found.reads for index in read.indices):
            return None
        if any(read.dtype.bytes == 1 for read in found.reads):
            return None  # quantised weights are smaller as they are
        shared = [axis for axis in found.channels if all(axis in factor.vars for factor in found.factors)]
        depth = max(shared, key=lambda axis: estimate(axis.extent), default=None)
        return _Product(found, depth, rewriter) if depth is not None and depth.extent.hi > 1 else None

    @functools.cached_property
    def is_narrow(self) -> bool:
        return _exactly(self.stream) is not None and _exactly(self.weights) is not None

    def _count(self, *, in_stream: bool, in_weights: bool) -> list[int]:
        axes = (
            x for x in self.stage.axes if (x in self.stream.vars, x in self.weights.vars) == (in_stream, in_weights)
        )
        return [max(estimate(axis.extent), 1) for axis in axes] or [1]

    def on_units(self, units: list[Unit], target: AnyTarget) -> dict[Precision, Callable[[], Form]]:
        if units[0].accumulators is Accumulators.FRAGMENTS:
            is_half = all(unwidened(factor).dtype.is_half for factor in self.found.factors)
            return {} if is_half else {Precision.MEDIUM: self._rounded}
        batch = math.prod(self._count(in_stream=True, in_weights=True))
        heights, columns = (
            self._count(in_stream=True, in_weights=False),
            math.prod(self._count(in_stream=False, in_weights=True)),
        )
        rows, depth = math.prod(heights), math.prod(max(estimate(axis.extent), 1) for axis in self.stage.reduce_axes)
        height = heights[-1] if self.found.windows else rows  # the rows of an image are tiles of their own
        words, runs = -(-max(estimate(self.depth.extent), 1) // 2), depth // max(estimate(self.depth.extent), 1)
        weights = batch * depth * columns
        converted = batch * rows * 2 * words + weights * (not _is_fixed(self.weights))

        def cycles(parts: int, products: int) -> float:
            unit = min(unit_cycles(target, x, height, columns, words, runs * products) for x in units)
            converting = arithmetic_cycles(target, parts * converted / target.lanes * _INSTRUCTIONS_A_PART)
            moving = transfer_cycles(target, 2 * parts * weights)
            return overlapped(batch * rows / height * unit, moving) + converting * (not self.is_narrow)

        vectors = batch * rows * depth * -(-columns // target.lanes)
        enough = _WORTHWHILE * product_cycles(target, vectors, 4 * weights) * share_left(self.stage, target)
        forms: dict[Precision, Callable[[], Form]] = {}
        if cycles(1, 1) < enough:
            forms[Precision.MEDIUM] = functools.partial(self._as_dots, Precision.MEDIUM, _one_part)
        if cycles(2, 3) < enough:
            forms[Precision.HIGH] = functools.partial(self._as_dots, Precision.HIGH, _two_parts)
        return forms

    def with_narrow_weights(self, target: AnyTarget) -> dict[Precision, Callable[[], Form]]:
        weights, rows = self.weights, math.prod(self._count(in_stream=True, in_weights=False))
        if not (isinstance(weights, Read) and isinstance(constant := weights.source, Constant)) or self.found.windows:
            return {}

        def narrowed() -> Form:
            narrow = Constant(constant.name, constant.array.astype(_BF16.numpy))
            return self._with(
                self.stage.reduce_axes, apply("mul", self.stream, cast(narrow[weights.indices], _F32)), self.needed
            )

        is_fetched = constant.array.nbytes > target.l2_bytes and 2 * rows <= balance(target)
        return {Precision.MEDIUM: narrowed} if is_fetched else {}

    def _rounded(self) -> Form:
        factors = []
        for factor in self.found.factors:
            value, position = over_own_axes(factor, self.stage)
            stored = self._stored("narrow", tuple(position), cast(value, _BF16))
            factors.append(cast(stored.at(list(position.values())), _F32))
        return self._with(self.stage.reduce_axes, apply("mul", *factors), self.needed)

    def _as_dots(self, precision: Precision, parts: Parts) -> Form:
        stage, depth, pair = self.stage, self.depth, Axis("pair", ceil_div(self.depth.extent, 2))
        value, position = over_own_axes(self.stream, stage)
        streams = []
        for part in parts(value):
            axes, part, is_whole = padded_to_words(part, tuple(position), tuple(position.values()), depth, 2)
            element = self._stored("narrow", axes, part).at(list(position.values()))
            streams.append(word_of(element, depth, pair, 2, is_padded=is_whole))
        value, position = over_own_axes(self.weights, stage)
        panels = []
        for part in parts(value):
            word = word_of(Form(tuple(position), part).at(list(position.values())), depth, pair, 2)
            axes = tuple(x for x in (pair if axis is depth else axis for axis in stage.all_axes) if x in word.vars)
            panels.append(self._stored("words", axes, word).value)
        dots = [apply("dot_bfloat16", streams[a], panels[b]) for a, b in _TERMS[precision]]
        over = tuple(pair if axis is depth else axis for axis in stage.reduce_axes)
        return self._with(
            over, functools.reduce(functools.partial(apply, "add"), dots), _for_either_term(self.needed, depth, pair)
        )

    def _stored(self, name: str, axes: tuple[Axis, ...], value: Expr) -> Form:
        """The compiler's own tensors are laid out for words, so only those serve as they are."""
        if not (isinstance(value, Read) and isinstance(value.source, Stage)):
            value = self.rewriter.define(Stage(f"{self.stage.name}_{name}", axes, value, origins=self.stage.origins))
        return Form(axes, value)

    def _with(self, over: tuple[Axis, ...], term: Expr, needed: Expr) -> Form:
        stage, term = self.stage, build.skippable(needed, term)
        return self.rewriter.keep(Stage(stage.name, stage.axes, term, over, Reducer.SUM, stage.origins))


def _for_either_term(condition: Expr, depth: Axis, pair: Axis) -> Expr:
    """A condition on a term, as one that holds for a pair if it does for either of its terms."""
    claims: list[Index] = []
    for claim in conjuncts(condition):
        first, second = (claim.substitute({depth: pair.index * 2 + place}) for place in (0, 1))
        if (gap := (second - first).value) is not None:
            claims.append(second if gap > 0 else first)
    return build.all_of(map(build.nonneg, claims))


def _is_fixed(factor: Expr) -> bool:
    return all(map(is_constant, reads_in(factor)))


def _exactly(value: Expr) -> Expr | None:
    """The bfloat16 that a float32 was widened from, if it was."""
    match value:
        case Op(name="cast", args=(inner,)) if inner.dtype is _BF16:
            return inner
        case When(args=(condition, inside, Const(value=0))):
            return (found := _exactly(inside)) and build.when(condition, found, 0)
        case Read(source=Stage(reducer=None, body=Op(name="cast") | When())):
            return _exactly(inlined(value))
        case Read(source=Constant(array=array)):
            words = array.view(np.uint32)
            return None if (words.flat[:64] & 0xFFFF).any() or (words & 0xFFFF).any() else cast(value, _BF16)
    return None


def _one_part(value: Expr) -> list[Expr]:
    return [_exactly(value) or apply("round_bfloat16", value)]


def _two_parts(value: Expr) -> list[Expr]:
    """An infinity goes in the low part, and its sign alone in the high one. It then never meets the other operand's
    low part, which may be zero or of the other sign, and so makes no NaN that float32 would not.
    """
    is_finite = apply("lt", apply("abs", value), math.inf)
    sign = build.select(apply("lt", value, 0), build.const(-1, _F32), 1)
    high = apply(
        "round_bfloat16", build.select(is_finite, apply("min", apply("max", value, -_LARGEST), _LARGEST), sign)
    )
    return [high, apply("round_bfloat16", apply("sub", value, cast(high, _F32)))]
