"""Spots kernels that are often run on a single row against long operands, as attention is for each new token.

Packing those operands then costs more than the product, so that size gets a schedule of its own.
"""

from dataclasses import replace

from einfuse._expr.index import ONE, Axis, Index, Size, Var, product
from einfuse._expr.mapper import Mapper
from einfuse._tensor.contraction import product_of
from einfuse._tensor.ir import Stage, Tensor
from einfuse._tensor.kernel import Kernel, Store, handle


def row_count(kernel: Kernel) -> Size | None:
    """The size that counts the rows of a contraction whose packed operand grows with another size."""
    for stage in kernel.stages:
        if (found := product_of(stage)) and not found.has_weights:
            rows = product(stage.shape[axis] for axis in found.rows if stage.shape[axis].value is None).atom
            lengths = product(axis.extent for axis in stage.all_axes[stage.rank - 1 :])
            if isinstance(rows, Size) and rows.index.lo <= 1 and lengths.vars - {rows}:
                return rows
    return None


def with_one(kernel: Kernel, size: Size) -> Kernel:
    """The kernel where `size` is 1. It has the same loops, so its steps can be replayed on the original."""
    one: dict[Var, Index] = {size: ONE}
    tensors: dict[str, Tensor] = {param.name: param for param in kernel.params}
    stages, stores = [], {}
    for old in kernel.stages:
        axes = [Axis(axis.name, axis.extent.substitute(one)) for axis in old.all_axes]
        renamed = dict(zip(old.all_axes, axes, strict=True))
        mapper = Mapper(one | {a: b.index for a, b in renamed.items()}, lambda x, at: tensors[x.name][at])
        stages.append(Stage(old.name, axes[: old.rank], mapper.expr(old.body), axes[old.rank :], old.reducer))
        tensors[old.name] = handle(stages[-1])
        if store := kernel.stores.get(old.name):
            stores[old.name] = Store(store.param, mapper.index(store.address), tuple(renamed[x] for x in store.serial))
    return replace(kernel, stages=tuple(stages), stores=stores)
