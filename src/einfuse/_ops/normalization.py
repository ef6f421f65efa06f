"""Softmax and the norms, in their stable forms. Half precision is widened first and rounded once, at the end."""

from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ZERO, as_index, product
from einfuse._expr.scalar import Expr
from einfuse._ops import reductions
from einfuse._ops.assembly import pad
from einfuse._ops.broadcast import apply, cast, elementwise, elementwise_onto, widen
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.scalars import add, div, mul, number, reciprocal, sub
from einfuse._ops.views import reshape, unsqueeze
from einfuse._tensor.ir import Reducer, Tensor


def softmax(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = widen(g, x)
    top = reductions.reduce(g, wide, axes, Reducer.MAX_ANY)
    terms = elementwise(g, "exp", lambda value, m: build.apply("exp", sub(value, m)), wide, top)
    scale = elementwise(g, "inverse", reciprocal, reductions.total(g, terms, axes))
    return cast(g, elementwise(g, "softmax", mul, terms, scale), x.dtype)


def log_softmax(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The greatest terms, each 1, are summed apart from the rest, so that a result near 0 keeps its digits."""
    wide = widen(g, x)
    gaps = apply(g, "sub", wide, reductions.reduce(g, wide, axes, Reducer.MAX_ANY))
    ones = elementwise(g, "greatest", lambda gap: build.cast(build.apply("eq", gap, 0), wide.dtype), gaps)
    rest = elementwise(g, "exp", lambda gap: build.select(build.apply("eq", gap, 0), 0, build.apply("exp", gap)), gaps)
    sums = [reductions.total(g, terms, axes) for terms in (ones, rest)]
    logs = elementwise(g, "log", lambda count, others: build.apply("log1p", add(sub(count, 1), others)), *sums)
    return cast(g, elementwise(g, "log_softmax", sub, gaps, logs), x.dtype)


def hardmax(g: Builder, x: Tensor, axis: int) -> Tensor:
    """1 at the first greatest element along `axis`, else 0."""
    axis = axis_of(axis, x.rank)
    best = reductions.arg_extreme(g, x, axis, Reducer.MAX, last=False)
    return g.compute(
        "hardmax",
        x.shape,
        lambda i: build.cast(build.apply("eq", best[replaced(i, axis, 0)], build.index_value(i[axis])), x.dtype),
    )


def _inverse_root(value: Expr, epsilon: float) -> Expr:
    return div(1, build.apply("sqrt", add(value, epsilon)))


def _inverse_rms(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    squares = reductions.sum_of_squares(g, x, axes)
    count = number(product(x.shape[axis] for axis in axes), x.dtype)
    return elementwise(g, "inverse_rms", lambda value: _inverse_root(div(value, count), epsilon), squares)


def _affine(g: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    y = elementwise_onto(g, "scale", mul, x, cast(g, scale, x.dtype))
    return cast(g, y if bias is None else elementwise_onto(g, "shift", add, y, cast(g, bias, x.dtype)), dtype)


def _standardize(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    wide = widen(g, x)
    mean = reductions.mean(g, wide, axes)
    deviation = apply(g, "sub", wide, mean)
    inverse = _inverse_rms(g, deviation, axes, epsilon)
    return elementwise(g, "norm", mul, deviation, inverse), mean, inverse


def layer_norm(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor | None, axes: Sequence[int], epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    y, mean, inverse = _standardize(g, x, axes, epsilon)
    return _affine(g, y, scale, bias, x.dtype), mean, inverse


def rms_norm(g: Builder, x: Tensor, scale: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """The result has the type of `scale`."""
    wide = widen(g, x)
    return _affine(g, elementwise(g, "norm", mul, wide, _inverse_rms(g, wide, axes, epsilon)), scale, None, scale.dtype)


def per_channel(g: Builder, values: Tensor, x: Tensor) -> Tensor:
    """A vector with an entry for each channel of `x`, shaped to broadcast along its axis 1."""
    check_rank(x, 2)
    g.equate_shapes(values.shape, x.shape[1:2], "a per-channel operand and the channels")
    return unsqueeze(g, values, range(1, x.rank - 1))


def group_norm(g: Builder, x: Tensor, scale: Tensor, bias: Tensor, groups: int, epsilon: float) -> Tensor:
    """Normalise each group of channels of each sample, then scale and shift each channel."""
    check_rank(x, 2)
    g.require(groups - 1, "there must be at least one group, not {}", groups)
    grouped = reshape(g, x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    y = reshape(g, _standardize(g, grouped, range(2, grouped.rank), epsilon)[0], x.shape)
    return _affine(g, y, per_channel(g, scale, x), per_channel(g, bias, x), x.dtype)


def instance_norm(g: Builder, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    y = _standardize(g, x, range(2, x.rank), epsilon)[0]
    return _affine(g, y, per_channel(g, scale, x), per_channel(g, bias, x), x.dtype)


def batch_norm(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """With given statistics, which broadcast against `x` as `scale` and `bias` do."""
    wide = widen(g, x)
    scale, bias, mean, variance = (cast(g, operand, wide.dtype) for operand in (scale, bias, mean, variance))
    factor = elementwise(g, "factor", lambda s, v: mul(s, _inverse_root(v, epsilon)), scale, variance)
    shift = elementwise(g, "shift", lambda b, m, f: sub(b, mul(m, f)), bias, mean, factor)
    return cast(g, elementwise_onto(g, "norm", lambda v, f, s: add(mul(v, f), s), wide, factor, shift), x.dtype)


def moments(g: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the population variance, widened."""
    wide = widen(g, x)
    mean = reductions.mean(g, wide, axes)
    deviation = apply(g, "sub", wide, mean)
    return mean, reductions.mean(g, apply(g, "mul", deviation, deviation), axes)


def unit_norm(g: Builder, x: Tensor, axis: int, order: int) -> Tensor:
    """`x` over its L1 or L2 norm along `axis`; zeros stay zeros."""
    wide = widen(g, x)
    norm = (reductions.l1_norm if order == 1 else reductions.l2_norm)(g, wide, [axis])
    y = elementwise(g, "norm", lambda v, n: build.select(build.apply("eq", n, 0), 0, div(v, n)), wide, norm)
    return cast(g, y, x.dtype)


def local_response_norm(g: Builder, x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """Divide by a power of the mean square of `size` neighbouring channels."""
    check_rank(x, 2)
    g.require(size - 1, "the size must be positive, not {}", size)
    wide = widen(g, x)
    widths = [(as_index((size - 1) // 2), as_index(size // 2)) if axis == 1 else (ZERO, ZERO) for axis in range(x.rank)]
    squares = pad(g, apply(g, "mul", wide, wide), widths, build.const(0, wide.dtype))
    sums = g.reduce("sum", x.shape, [size], Reducer.SUM, lambda i, k: squares[replaced(i, 1, i[1] + k[0])])
    y = elementwise(
        g, "norm", lambda v, s: div(v, build.apply("pow", add(mul(s, alpha / size), bias), beta)), wide, sums
    )
    return cast(g, y, x.dtype)
