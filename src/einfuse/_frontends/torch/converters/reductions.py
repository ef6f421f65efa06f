"""Reductions and scans. Results keep the reduced axes here, and lose them as the importer conforms them."""

from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.index import ONE, as_index, product
from einfuse._frontends.torch.call import Call, Int, Value, axes, converts
from einfuse._frontends.torch.converters.indexing import with_an_axis
from einfuse._ops import reductions, sorting, views
from einfuse._ops.broadcast import apply
from einfuse._ops.scalars import div, relu, sub
from einfuse._ops.scans import cumulative
from einfuse._tensor.ir import Reducer, Tensor

_Dims = int | Sequence[int] | None
_REDUCERS = {"sum": Reducer.SUM, "cumsum": Reducer.SUM, "prod": Reducer.PRODUCT, "cumprod": Reducer.PRODUCT}
_REDUCERS |= {f"{kind}{name}": Reducer[name.upper()] for kind in ("", "a", "arg") for name in ("max", "min")}
_REDUCERS |= {"any": Reducer.ANY, "all": Reducer.ALL}


@converts("sum prod amax amin max.default min.default")
def _reduce(c: Call, x: Tensor, dims: _Dims = None, keepdim: bool = False) -> Tensor:
    return reductions.reduce(c.g, c.tensor(x), axes(dims, x), _REDUCERS[c.name])


@converts("any all")
def _quantify(c: Call, x: Tensor, dims: _Dims = None, keepdim: bool = False) -> Tensor:
    over = [] if dims == [] else axes(dims, x)
    return reductions.reduce(c.g, c.tensor(x, build.TRUE.dtype), over, _REDUCERS[c.name])


@converts("mean")
def _mean(c: Call, x: Tensor, dims: _Dims = None, keepdim: bool = False) -> Tensor:
    return reductions.mean(c.g, c.tensor(x), axes(dims, x))


@converts("logsumexp")
def _log_sum_exp(c: Call, x: Tensor, dims: _Dims, keepdim: bool) -> Tensor:
    return reductions.log_sum_exp(c.g, c.tensor(x), axes(dims, x))


@converts("var.correction var_mean.correction")
def _variance(c: Call, x: Tensor, dims: _Dims, correction: Value | None, keepdim: bool) -> list[Tensor]:
    over, wide = axes(dims, x), c.tensor(x, c.dtype.accumulator)
    mean = reductions.mean(c.g, wide, over)
    squares = reductions.sum_of_squares(c.g, apply(c.g, "sub", wide, mean), over)
    count, lost = product(x.shape[axis] for axis in over), 1 if correction is None else correction
    return [c.map(lambda total, n, k: div(total, relu(sub(n, k))), squares, count, lost), mean]


@converts("argmax argmin")
def _arg_extreme(c: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = views.reshape(c.g, x, [x.size]) if dim is None else with_an_axis(c, x)
    return reductions.arg_extreme(c.g, x, dim or 0, _REDUCERS[c.name], last=False)


@converts("max.dim min.dim")
def _extreme(c: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [_reduce(c, x, dim), _arg_extreme(c, x, dim, keepdim)]


@converts("cumsum cumprod")
def _cumulative(c: Call, x: Tensor, dim: int) -> Tensor:
    return cumulative(c.g, with_an_axis(c, c.tensor(x)), dim, _REDUCERS[c.name], exclusive=False, reverse=False)


@converts("topk")
def _top_k(c: Call, x: Tensor, count: Int, dim: int, largest: bool, is_sorted: bool) -> Sequence[Tensor]:
    return sorting.top_k(c.g, with_an_axis(c, x), as_index(count) if x.rank else ONE, dim, largest)


@converts("sort")
def _sort(c: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Sequence[Tensor]:
    return _top_k(c, x, with_an_axis(c, x).shape[dim], dim, descending, True)
