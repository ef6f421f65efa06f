"""Makes up sizes and feeds for a plan when none are given."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._expr.index import Var
from einfuse._host.ir import HostProgram
from einfuse._runtime.plan import Port

_USUAL_SIZE = 128
_SIZES_TO_TRY = sorted(range(1, 1025), key=lambda size: abs(size - _USUAL_SIZE))
_MOST_BITS = 22  # in the product of the sizes picked for one input
_SMALLEST_VOCABULARY = 100


def pick_sizes(plan: HostProgram) -> dict[Var, int]:
    """A batch of 1 and moderate other sizes. For each guard that then fails, one size moves until it holds."""
    inner = {var for feed in plan.feeds for extent in feed.shape[len(feed.shape) > 1 :] for var in extent.vars}
    most_axes = max((sum(not inner.isdisjoint(n.vars) for n in feed.shape) for feed in plan.feeds), default=0)
    usual = min(_USUAL_SIZE, 1 << _MOST_BITS // max(most_axes, 1))
    sizes: dict[Var, int] = {size: usual if size in inner else 1 for size in plan.sizes}
    for place, guard in enumerate(plan.guards):
        if guard.nonneg.evaluate(sizes.__getitem__) >= 0:
            continue
        movable = [size for size in reversed(plan.sizes) if size in guard.nonneg.vars]
        for value, size in itertools.product(_SIZES_TO_TRY, movable):
            trial = sizes | {size: value}
            if all(known.nonneg.evaluate(trial.__getitem__) >= 0 for known in plan.guards[place::-1]):
                sizes = trial
                break
        else:
            raise InputError(f"cannot pick sizes ({guard.complaint(sizes.__getitem__)}); give --shape or --inputs")
    return sizes


def random_feeds(ports: Sequence[Port], sizes: Mapping[Var, int]) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    shapes = [tuple(extent.evaluate(sizes.__getitem__) for extent in port.shape) for port in ports]
    try:
        return {
            port.name: np.asarray(_values(port, shape, rng), port.dtype.numpy)
            for port, shape in zip(ports, shapes, strict=True)
        }
    except (MemoryError, ValueError):
        raise InputError(f"cannot allocate inputs of the shapes {[list(shape) for shape in shapes]}") from None


def _values(port: Port, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Integers are often subscripts, and only an input's name hints at what they may be."""
    name = port.name.lower()
    if "mask" in name:
        return np.ones(shape)
    if port.dtype.is_float:
        return rng.standard_normal(shape, np.float32)
    if "position" in name and shape:
        return np.zeros(shape, np.int64) + np.arange(shape[-1])
    if "type" in name or "segment" in name:
        return np.zeros(shape)
    return rng.integers(_SMALLEST_VOCABULARY if "ids" in name or "token" in name else 2, size=shape)
