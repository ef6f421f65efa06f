"""Finds the keys that a mask hides by their position alone, as causal and sliding masks do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from einfuse._expr import build
from einfuse._expr.index import ZERO, Axis, Index, is_nonneg, is_within
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Const, Expr, NonNeg, Op, Read, When
from einfuse._rewrite.affine import inlined
from einfuse._tensor.ir import Stage

_HIDDEN = -1e9  # a logit so low has a weight of 0 beside any real one


@dataclass(frozen=True)
class Mask:
    """`logit` is -inf unless each of the `claims`, which are linear in the key, is at least 0."""

    logit: Expr
    claims: tuple[Index, ...] = ()
    was_finite: bool = False  # the program had a low number there
    may_hide_more: bool = False


def mask_of(logit: Expr, key: Axis) -> Mask:
    """Under a finite mask, a row with no real logit weighs the hidden keys too. So there must be no such row."""
    mask = _mask(logit, key)
    is_safe = not mask.was_finite or (not mask.may_hide_more and _has_a_key(mask.claims, key))
    return mask if mask.claims and is_safe else Mask(logit)


def _mask(logit: Expr, key: Axis) -> Mask:
    match logit:
        case Read(source=Stage(reducer=None)):
            return _mask(inlined(logit), key)
        case When(args=(condition, a, b)) | Op(name="select", args=(condition, a, b)):
            if _is_hidden(a):
                condition, a, b = _negated(condition), b, a
            if isinstance(b, Const) and _is_hidden(b):
                parts, inner = _conjuncts(condition), _mask(a, key)
                claims = tuple(x.index for x in parts if isinstance(x, NonNeg) and _is_linear(x.index, key))
                value = (build.when if isinstance(logit, When) else build.select)(condition, inner.logit, -math.inf)
                hides = inner.may_hide_more or len(claims) < len(parts)
                return Mask(value, claims + inner.claims, inner.was_finite or b.value > -math.inf, hides)
        case Op(name="cast", args=(value,)) if value.dtype.is_float:
            if (mask := _mask(value, key)).claims:
                return replace(mask, logit=build.cast(mask.logit, logit.dtype))
        case Op(name="add", args=sides):
            for side, score in (sides, sides[::-1]):
                if (mask := _mask(side, key)).claims:
                    hides = mask.may_hide_more or _may_hide(score, key)
                    return replace(mask, logit=build.apply("add", mask.logit, score), may_hide_more=hides)
    return Mask(logit, may_hide_more=_may_hide(logit, key))


def _is_hidden(value: Expr) -> bool:
    return isinstance(value, Const) and value.value <= _HIDDEN


def _negated(condition: Expr) -> Expr:
    match condition:
        case Read(source=Stage(reducer=None)):
            return _negated(inlined(condition))
        case Op(name="select", args=(a, Const(value=True), Const(value=False))):
            return _negated(a)
        case Op(name="select", args=(a, Const(value=False), Const(value=True))):
            return a
        case Op(name="or", args=(a, b)):
            return build.apply("and", _negated(a), _negated(b))
    return build.apply("not", condition)


def _conjuncts(condition: Expr) -> list[Expr]:
    match condition:
        case Read(source=Stage(reducer=None)):
            return _conjuncts(inlined(condition))
        case Op(name="and", args=(a, b)) | Op(name="select", args=(a, b, Const(value=False))):
            return _conjuncts(a) + _conjuncts(b)
        case Op(name="select", args=(a, Const(value=False), Const(value=True))):
            return _conjuncts(_negated(a))
    return [] if condition is build.TRUE else [condition]


def _is_linear(claim: Index, key: Axis) -> bool:
    return not claim.lookups and bool((claim.stride(key) or ZERO).value)


def _may_hide(logit: Expr, key: Axis) -> bool:
    """Whether anything but a product's sums, and numbers, goes into it: a mask from data might."""
    match logit:
        case Read(source=Stage(reducer=None)):
            return _may_hide(inlined(logit), key)
        case Read(source=source):
            return key in logit.vars and not isinstance(source, Stage)
    return _is_hidden(logit) or any(_may_hide(arg, key) for arg in logit.args)


def _has_a_key(claims: Sequence[Index], key: Axis) -> bool:
    """Whether every row sees the first key, or one on the edge of a claim."""
    edges = [Mapper({key: ZERO}).index(x) * -slope for x in claims if (slope := (x.stride(key) or ZERO).hi) in (1, -1)]
    candidates = [ZERO, *(edge for edge in edges if is_within(edge, key.extent))]
    return any(all(is_nonneg(claim.substitute({key: place})) for claim in claims) for place in candidates)
