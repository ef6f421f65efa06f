"""Lets instances whose kernels differ only in the names of their sizes share one, as the layers of a decoder may."""

from collections.abc import Mapping
from dataclasses import replace

from einfuse._expr.index import Axis, Index, Var
from einfuse._expr.mapper import Mapper
from einfuse._schedule.keys import family_key, sizes_in
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Kernel, Param, Store

Renaming = Mapping[Var, Index]


class Likenesses:
    def __init__(self) -> None:
        self._families: dict[object, list[tuple[Kernel, list[Var]]]] = {}

    def first_like(self, kernel: Kernel) -> tuple[Kernel, Renaming]:
        """An earlier kernel and the renaming that makes it this one; or else this one."""
        if not any(param.size.vars for param in kernel.params):
            return kernel, {}
        sizes: list[Var] = [*sizes_in(kernel)]
        extents = [[axis.extent.value for axis in stage.all_axes] for stage in kernel.stages]
        family = self._families.setdefault((family_key(kernel), len(sizes), repr(extents)), [])
        for earlier, theirs in family:
            renaming = {old: new.index for old, new in zip(theirs, sizes, strict=True)}
            if _text(earlier, renaming) == kernel.text and _text(earlier, {}) == earlier.text:
                return earlier, renaming
        family.append((kernel, sizes))
        return kernel, {}


def _text(kernel: Kernel, renaming: Renaming) -> str:
    params = tuple(
        Param(x.name, x.size.substitute(renaming), x.dtype, owned=x.owned, constant=x.constant) for x in kernel.params
    )
    stages, stores = [], {}
    for stage in kernel.stages:
        axes = {axis: Axis(axis.name, axis.extent.substitute(renaming)) for axis in stage.all_axes}
        mapper, own = Mapper({**renaming, **{old: new.index for old, new in axes.items()}}), list(axes.values())
        stages.append(Stage(stage.name, own[: stage.rank], mapper.expr(stage.body), own[stage.rank :], stage.reducer))
        if store := kernel.stores.get(stage.name):
            stores[stage.name] = Store(store.param, mapper.index(store.address), tuple(axes[x] for x in store.serial))
    return replace(kernel, params=params, stages=tuple(stages), stores=stores).text
