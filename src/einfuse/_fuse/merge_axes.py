"""Merges neighbouring axes of a kernel wherever every access treats them as one.

y[(h * 7 + w) * 64 + c] = f(x[(h * 7 + w) * 64 + c], b[c])   ->   y[p * 64 + c] = f(x[p * 64 + c], b[c]), p in 49
"""

from dataclasses import replace

from einfuse._expr.index import ZERO, Axis, Index, Var
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Lookup, Read, Source, postorder
from einfuse._tensor.ir import Stage, make_axes
from einfuse._tensor.kernel import Kernel, Param, handle


def merge_axes(kernel: Kernel) -> Kernel:
    for place in reversed(range(len(kernel.stages))):
        for axis in reversed(range(len(kernel.stages[place].all_axes) - 1)):
            if (pairs := _affected(kernel, kernel.stages[place], axis)) is not None:
                kernel = _merged(kernel, pairs)
    return kernel


def _affected(kernel: Kernel, start: Stage, axis: int) -> dict[str, int] | None:
    """The stages that must merge a pair too, and its first axis in each; None if one of them cannot."""
    stages = {stage.name: stage for stage in kernel.stages}
    pairs: dict[str, int] = {}
    pending = [(start.name, axis)]
    while pending:
        name, first = pending.pop()
        if name in pairs:
            if pairs[name] != first:
                return None
            continue
        pairs[name], stage = first, stages[name]
        if first + 1 == stage.rank or (name in kernel.aligned and first + 1 == kernel.shared):
            return None
        if name in kernel.aligned and first < kernel.shared:
            pending += [(other, first) for other in kernel.aligned]
        outer, inner = stage.all_axes[first : first + 2]
        store = kernel.stores.get(name)
        if store and not _is_linear(store.address, outer, inner):
            return None
        for node in postorder([stage.body]):
            subscripts = list(node.indices)
            if isinstance(node, Read) and not isinstance(node.source, Param):
                place = _place_of(subscripts, outer, inner)
                if place is not None and stages[node.source.name].shape[place : place + 2] == (
                    outer.extent,
                    inner.extent,
                ):
                    pending.append((node.source.name, place))
                    del subscripts[place : place + 2]
            if not all(_is_linear(index, outer, inner) for index in subscripts):
                return None
        for reader in kernel.stages if first < stage.rank else ():
            for read in reader.reads:
                if read.source.name == name:
                    pair = [index.atom for index in read.indices[first : first + 2]]
                    own = list(reader.all_axes)
                    place = next((at for at in range(len(own)) if own[at : at + 2] == pair), None)
                    if place is None or (own[place].extent, own[place + 1].extent) != (outer.extent, inner.extent):
                        return None
                    pending.append((reader.name, place))
    return pairs


def _place_of(subscripts: list[Index], outer: Axis, inner: Axis) -> int | None:
    return next((at for at in range(len(subscripts)) if subscripts[at : at + 2] == [outer.index, inner.index]), None)


def _is_linear(index: Index, outer: Axis, inner: Axis) -> bool:
    """Whether the index depends on the two axes only through `outer * inner.extent + inner`, lookups aside."""
    if outer not in index.vars and inner not in index.vars:
        return True
    coarse, rest = index.separate(outer)
    fine, rest = rest.separate(inner)
    nested = (atom for part in (coarse, fine, rest) for monomial, _ in part.terms for atom in monomial)
    clean = all(isinstance(atom, Lookup) or not {outer, inner} & atom.vars for atom in nested)
    return clean and coarse is fine * inner.extent


def _merged(kernel: Kernel, pairs: dict[str, int]) -> Kernel:
    stages: dict[str, Stage] = {}
    handles: dict[str, Source] = {}
    stores = dict(kernel.stores)

    def read(source: Source, indices: tuple[Index, ...]) -> Expr:
        if source.name in pairs:
            indices = indices[: pairs[source.name]] + indices[pairs[source.name] + 1 :]
        return Read(handles.get(source.name, source), indices)

    for stage in kernel.stages:
        old, rank, values = list(stage.all_axes), stage.rank, dict[Var, Index]()
        extents = [axis.extent for axis in old]
        if (first := pairs.get(stage.name)) is not None:
            values[old.pop(first)] = ZERO
            extents[first : first + 2] = [extents[first] * extents[first + 1]]
            rank -= first < rank
        axes, reduce_axes = make_axes(extents[:rank]), make_axes(extents[rank:], "k")
        values |= {before: after.index for before, after in zip(old, axes + reduce_axes, strict=True)}
        mapper = Mapper(values, read)
        stages[stage.name] = Stage(stage.name, axes, mapper.expr(stage.body), reduce_axes, stage.reducer, stage.origins)
        handles[stage.name] = handle(stages[stage.name])
        if stage.name in stores:
            stores[stage.name] = replace(stores[stage.name], address=mapper.index(stores[stage.name].address))
    shared = kernel.shared - (pairs.get(kernel.aligned[0], kernel.shared) < kernel.shared)
    return replace(kernel, stages=tuple(stages.values()), stores=stores, shared=shared)
