"""Turns each root stage of a nest into a function of the loop IR."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from einfuse._expr.index import Index, Size, product
from einfuse._expr.scalar import Expr
from einfuse._loops.ir import Fetch, For, Function, If, Statement, Write, walk
from einfuse._lower.nest import NestLowering
from einfuse._lower.storage import Storage, flat, memory_buffer
from einfuse._schedule.nest import Block, Kind, Nest
from einfuse._tensor.ir import flatten, indices_of
from einfuse._tensor.kernel import Param


@dataclass(frozen=True, eq=False)
class Launch:
    """`function.buffers` are named after the nest's params, or after stages that pass between launches."""

    function: Function
    blocks: tuple[Block, ...]
    written: frozenset[str]


def temporaries(nest: Nest) -> list[Param]:
    """Row-major memory for the stages that are neither results nor in scratch."""
    passed = [block for block in nest.blocks if block.store is None and not block.is_in_scratch]
    return [Param(x.name, x.strides(x.stage.shape)[1], x.stage.dtype, owned=True) for x in passed]


def lower(nest: Nest, lanes: int, precomputed: Collection[str] = ()) -> list[Launch]:
    """The launches in order, leaving out the root stages that are `precomputed`."""
    buffers = {param.name: memory_buffer(param) for param in (*nest.params, *temporaries(nest))}
    storages = {param.name: flat(buffers[param.name]) for param in nest.params}
    for block in nest.blocks:
        stage = block.stage
        if block.store is not None:
            storages[block.name] = Storage(buffers[block.store.param.name], stage.axes, block.store.address)
        elif not block.is_in_scratch:
            address = flatten(indices_of(stage.axes), block.strides(stage.shape)[0])
            storages[block.name] = Storage(buffers[block.name], stage.axes, address)
    launches = []
    for root in nest.blocks:
        if root.site is None and root.name not in precomputed:
            lowering = NestLowering(nest, lanes)
            body = lowering.root(root, storages)
            blocks = tuple(block for block in nest.blocks if nest.root_of(block) is root)
            parts = [part for statement in walk(body) for part in _parts(statement)]
            used = {source for part in parts if isinstance(part, Expr) for source in part.sources}
            used |= {statement.buffer for statement in walk(body) if isinstance(statement, Fetch)}
            sizes = {var for part in parts for var in part.vars if isinstance(var, Size)}
            sizes |= {var for var in lowering.scratch_bytes.vars if isinstance(var, Size)}
            function = Function(
                tuple(buffer for buffer in buffers.values() if buffer in used),
                tuple(sorted(sizes, key=lambda size: size.name)),
                body,
                product(loop.trips for loop in root.loops if loop.kind is Kind.PARALLEL),
                lowering.scratch_bytes,
            )
            written = frozenset(storages[block.name].buffer.name for block in blocks if not block.is_in_scratch)
            launches.append(Launch(function, blocks, written))
    return launches


def _parts(statement: Statement) -> Iterator[Expr | Index]:
    match statement:
        case Write(place, value):
            yield from (place, value)
        case Fetch(_, address):
            yield address
        case For(_, start, stop):
            yield from (start, stop)
        case If(condition):
            yield condition
