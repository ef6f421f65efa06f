"""Finds the operands that a launch could overwrite with a result, because each task is done with its part of them."""

from collections.abc import Iterator

from einfuse._schedule.nest import Block, Nest
from einfuse._tensor.ir import indices_of
from einfuse._tensor.kernel import Kernel


def overwritable(kernel: Kernel, nest: Nest, blocks: tuple[Block, ...]) -> Iterator[tuple[str, str]]:
    """Pairs of a result and an operand, as names of params. `blocks` are those of the launch, in order."""
    names = [block.name for block in blocks]
    shares_rows = kernel.shared > 0 and set(kernel.aligned) <= set(names)
    for place, writer in enumerate(blocks):
        if writer.store is None or writer.store.serial or writer.stage.reducer is not None:
            continue
        result = writer.store.param
        allowed = set(kernel.aligned) & set(names[:place]) if shares_rows else set()
        for operand in nest.params:
            readers = [block for block in nest.readers(operand.name) if block.name in names]
            if operand is result or not readers or (operand.dtype, operand.size) != (result.dtype, result.size):
                continue
            if all(
                (block is writer or block.name in allowed) and _mirrors(block, operand.name, writer)
                for block in readers
            ):
                yield result.name, operand.name


def _mirrors(reader: Block, operand: str, writer: Block) -> bool:
    """Whether each point of the reader reads the address that the same point of the writer stores to."""
    assert writer.store is not None
    axes = reader.stage.all_axes
    if tuple(axis.extent for axis in axes) != writer.stage.shape:
        return False
    address = writer.store.address.substitute(dict(zip(writer.stage.axes, indices_of(axes), strict=True)))
    return all(read.indices == (address,) for read in reader.stage.reads if read.source.name == operand)
