"""Recognises constants that are simple functions of their indices, which later passes can then reason about."""

from collections.abc import Sequence

import numpy as np

from einfuse._expr import build
from einfuse._expr.index import ZERO, Axis
from einfuse._expr.scalar import Expr
from einfuse._tensor.ir import Constant

_LONGEST_PROGRESSION = 1 << 16
SHORTEST_BAND = 192  # in shorter rows, leaving out what a mask hides costs more than it saves


def progression(constant: Constant, axes: Sequence[Axis]) -> Expr | None:
    """`[3, 5, 7, 9]` -> `3 + 2 * i`, so that gathering by such a table is a plain strided read. Bytes stay weights."""
    if not (constant.dtype.is_signed and constant.dtype.bits > 8 and 1 < constant.size.hi <= _LONGEST_PROGRESSION):
        return None
    array = constant.array
    first = int(array.flat[0])
    steps = [int(array.take(min(1, n - 1), axis).flat[0]) - first for axis, n in enumerate(array.shape)]
    if max(map(abs, [first, *steps])) > 1 << 31:
        return None
    if not np.array_equal(array, first + np.tensordot(steps, np.indices(array.shape), 1)):
        return None
    index = sum((axis.index * step for axis, step in zip(axes, steps, strict=True)), ZERO) + first
    return build.cast(build.index_value(index), constant.dtype)


def band(constant: Constant, axes: Sequence[Axis]) -> Expr | None:
    """A causal or sliding mask -> a test of `column - row`. It has one value on some diagonals, and one off them."""
    sides = [extent.hi for extent in constant.shape if extent.hi != 1]
    if len(sides) != 2 or min(sides) < SHORTEST_BAND:
        return None
    matrix = constant.array.squeeze()
    bits = matrix.view(f"u{matrix.itemsize}")
    diagonals = np.concatenate([bits[:0:-1, 0], bits[0]])
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    is_band = len(changes) == 1 or (len(changes) == 2 and diagonals[0] == diagonals[-1])
    if not is_band or not np.array_equal(bits[1:, 1:], bits[:-1, :-1]):
        return None
    row, column = (axis.index for axis in axes if axis.extent.hi > 1)
    diagonal, (*start, end) = column - row + len(matrix) - 1, changes.tolist()
    inside, outside = (build.const(x, constant.dtype) for x in diagonals[[end - 1, end]].view(matrix.dtype))
    condition = build.all_of([*(build.nonneg(diagonal - x) for x in start), build.less(diagonal, end)])
    return build.select(condition, inside, outside)
