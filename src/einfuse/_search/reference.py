"""Checks results against the interpreter: all of a small kernel's, and three boxes of a large one's."""

import random
from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr
from einfuse._schedule.nest import Nest
from einfuse._schedule.regions import Span, Spans, needed, whole
from einfuse._search.task import Sizes
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Stage, Tensor, make_axes
from einfuse._tensor.kernel import Kernel

_MOST_POINTS = 1 << 22  # of one box, over all the stages that it needs
_TOLERANCES = {DType.FLOAT16: 2e-3, DType.BFLOAT16: 1.6e-2}

Box = Sequence[range]


def agree(actual: Array, expected: Array, tolerance: float = 1e-4) -> bool:
    """Floats may differ by a share of the largest, since a schedule changes the order of sums; nothing else may."""
    dtype = DType.of(expected.dtype)
    if np.array_equal(actual, expected) or not dtype.is_float or actual.shape != expected.shape:
        return np.array_equal(actual, expected)
    actual, expected = (array.astype(dtype.accumulator.numpy, copy=False) for array in (actual, expected))
    largest = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    return np.allclose(actual, expected, 0, _TOLERANCES.get(dtype, tolerance) * largest, equal_nan=True)


def matches_reference(kernel: Kernel, arrays: Mapping[str, Array], sizes: Sizes) -> bool:
    """`arrays` has each param by name, after a run."""
    nest = Nest.of(kernel)
    for name, store in kernel.stores.items():
        for box in _boxes(nest, name, sizes):
            values = dict(arrays)
            for other, region in _regions(nest, name, box, sizes).items():
                stage = nest[other].stage
                operands: dict[Tensor, Array] = {x: values[x.name] for x in stage.operands}
                values[other] = np.zeros([n.evaluate(sizes.__getitem__) for n in stage.shape], stage.dtype.numpy)
                values[other][_slices(region)] = evaluate(_part(stage, stage.body, region), operands, sizes)
            addresses = _part(Stage(name, stage.axes, stage.body), build.index_value(store.address), box)
            if not agree(arrays[store.param.name][evaluate(addresses, {}, sizes)], values[name][_slices(box)]):
                return False
    return True


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _part(stage: Stage, body: Expr, box: Box) -> Stage:
    axes = make_axes(map(len, box), "part")
    moved = {old: new.index + span.start for old, new, span in zip(stage.axes, axes, box, strict=True)}
    return Stage(stage.name, axes, Mapper(moved).expr(body), stage.reduce_axes, stage.reducer)


def _regions(nest: Nest, result: str, box: Box, sizes: Sizes) -> dict[str, Box]:
    """The part of each stage that the box needs, operands first."""
    spans, boxes = dict[str, Spans](), dict[str, Box]()
    for block in reversed(nest.blocks):
        if block.name == result:
            boxes[result] = box
        elif any(reader.name in spans for reader in nest.readers(block.name)):
            ends = [(x.start, x.start + x.extent) for x in needed(nest, block, spans)]
            boxes[block.name] = [range(*(end.evaluate(sizes.__getitem__) for end in pair)) for pair in ends]
        else:
            continue
        own = [Span.exactly(as_index(span.start), as_index(len(span))) for span in boxes[block.name]]
        spans[block.name] = (*own, *whole(block)[block.stage.rank :])
    return dict(reversed(boxes.items()))


def _boxes(nest: Nest, result: str, sizes: Sizes) -> Iterator[Box]:
    def points(lengths: Sequence[int]) -> int:
        return sum(
            prod(map(len, box)) * prod(axis.extent.evaluate(sizes.__getitem__) for axis in nest[name].stage.reduce_axes)
            for name, box in _regions(nest, result, list(map(range, lengths)), sizes).items()
        )

    shape = [extent.evaluate(sizes.__getitem__) for extent in nest[result].stage.shape]
    lengths, rng = shape.copy(), random.Random(0)
    while max(lengths, default=0) > 1 and points(lengths) > _MOST_POINTS:
        lengths[lengths.index(max(lengths))] = (max(lengths) + 1) // 2
    room = [extent - length for extent, length in zip(shape, lengths, strict=True)]
    for corner in {tuple(room), (0,) * len(room), tuple(rng.randint(0, most) for most in room)}:
        yield [range(start, start + length) for start, length in zip(corner, lengths, strict=True)]
