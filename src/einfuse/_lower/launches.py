"""Turns each root stage of a nest into a function of the loop IR."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

from einfuse._expr.index import Size
from einfuse._expr.scalar import Expr
from einfuse._loops.ir import Fetch, Function, parts_of, walk
from einfuse._lower.arithmetic import Arithmetic
from einfuse._lower.storage import Storage, Storages, flat, memory_buffer
from einfuse._schedule.nest import Block, Nest
from einfuse._tensor.ir import flatten, indices_of
from einfuse._tensor.kernel import Param


@dataclass(frozen=True, eq=False)
class Launch:
    """`function.buffers` are named after the nest's params, or after stages that pass between launches."""

    function: Function
    blocks: tuple[Block, ...]
    written: frozenset[str]

    @cached_property
    def stages_text(self) -> str:
        return "\n".join(repr(block.stage) for block in self.blocks)


def temporaries(nest: Nest) -> list[Param]:
    """Row-major memory for the stages that are neither results nor in scratch."""
    passed = [block for block in nest.blocks if block.store is None and not block.is_in_scratch]
    return [Param(x.name, x.strides(x.stage.shape)[1], x.stage.dtype, owned=True) for x in passed]


RootLowering = Callable[[Nest, Block, Storages], Function]  # gives one that lacks its arguments


def lower(nest: Nest, lower_root: RootLowering, precomputed: Collection[str] = ()) -> list[Launch]:
    """The launches in order, leaving out the root stages that are `precomputed`."""
    buffers = {param.name: memory_buffer(param) for param in (*nest.params, *temporaries(nest))}
    storages = {param.name: flat(buffers[param.name]) for param in nest.params}
    for block in nest.blocks:
        stage = block.stage
        if block.store is not None:
            address = Arithmetic(inlines_functions=False).index(block.store.address)
            storages[block.name] = Storage(buffers[block.store.param.name], stage.axes, address)
        elif not block.is_in_scratch:
            address = flatten(indices_of(stage.axes), block.strides(stage.shape)[0])
            storages[block.name] = Storage(buffers[block.name], stage.axes, address)
    launches = []
    for root in nest.blocks:
        if root.site is None and root.name not in precomputed:
            function = lower_root(nest, root, storages)
            blocks = tuple(block for block in nest.blocks if nest.root_of(block) is root)
            statements = list(walk(function.body))
            parts = [part for statement in statements for part in parts_of(statement)]
            used = frozenset().union(*{part.sources for part in parts if isinstance(part, Expr)})
            used |= {statement.buffer for statement in statements if isinstance(statement, Fetch)}
            parts += [function.scratch_bytes, *(axis.extent for axis in function.grid)]
            variables = frozenset().union(*{part.vars for part in parts})
            sizes = sorted((var for var in variables if isinstance(var, Size)), key=lambda size: size.name)
            function = replace(function, buffers=tuple(x for x in buffers.values() if x in used), sizes=tuple(sizes))
            written = frozenset(storages[block.name].buffer.name for block in blocks if not block.is_in_scratch)
            launches.append(Launch(function, blocks, written))
    return launches
