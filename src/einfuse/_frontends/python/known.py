"""Gives Python the value of a tensor that does not come from data."""

from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._expr.index import Index, as_index
from einfuse._frontends.python.record import Node, constant, feed, history, leaves
from einfuse._frontends.python.replay import Recording
from einfuse._frontends.python.tracing import ACTIVE, value_of
from einfuse._tensor.interpreter import interpret


def known_value(parts: Sequence[Node]) -> Array | None:
    """None if it takes a call to tell. A trace notes the sizes and numbers that the value rests on."""
    trace, nodes = ACTIVE.get(), history(parts, with_measured=False)
    sizes, numbers = (trace.sizes, trace.numbers) if trace else ({}, {})
    feeds = [node for node in nodes if node.operator is feed]
    used = {var for node in nodes for x in leaves(node.arguments) if isinstance(x, Index) for var in x.vars}
    used -= {size for node in nodes for size in node.found_sizes.values()}
    if not (numbers.keys() >= set(feeds) and sizes.keys() >= used):
        return None
    if trace:
        trace.numbers_read.update(feeds)
    if all(part.operator is constant for part in parts):
        arrays = [part.arguments[0] for part in parts]
    else:
        pins = {size: as_index(value_of(size.index, pin=any(x.outline.rank for x in parts))) for size in used}
        recording = Recording({str(place): x for place, x in enumerate(parts)}, pins=pins, with_measured=False)
        given = {node.outline.name: np.array(numbers[node]) for node in feeds}
        arrays = list(interpret(recording.program({}), given).values())
    value = np.asarray(arrays[0]).view() if len(arrays) == 1 else joined(np.stack(arrays, axis=-1))
    value.flags.writeable = False  # the tensor would not see a write
    return value


def joined(pairs: Array) -> Array:
    """Complex numbers, from their two parts along the last axis."""
    return pairs.view(f"c{2 * pairs.itemsize}")[..., 0]
