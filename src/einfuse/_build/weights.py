"""Lays out a module's constants in one block, packed as the schedules read them."""

from collections.abc import Mapping

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.limits import ALIGNMENT
from einfuse._runtime.memory import allocate
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Stage, Tensor


class Weights:
    """Constants are numbered in order of first use, so a run reads the block from start to end."""

    def __init__(self) -> None:
        self.offsets: list[int] = []
        self._numbers: dict[object, int] = {}
        self._recipes: list[tuple[Constant | Stage, Mapping[Tensor, Constant]]] = []
        self._size = 0

    def add(self, tensor: Constant | Stage, operands: Mapping[Tensor, Constant]) -> int:
        """The number of a constant, or of a stage of a kernel whose flat operands are these constants."""
        key = (tensor, *operands.values())
        if key not in self._numbers:
            self._numbers[key] = len(self.offsets)
            self.offsets.append(self._size)
            self._recipes.append((tensor, operands))
            self._size += -(-tensor.size.hi * tensor.dtype.bytes // ALIGNMENT) * ALIGNMENT
        return self._numbers[key]

    def assemble(self) -> Array:
        block = allocate(self._size)
        for offset, (tensor, operands) in zip(self.offsets, self._recipes, strict=True):
            value = evaluate(tensor, {param: constant.array.reshape(-1) for param, constant in operands.items()}, {})
            np.ndarray(value.shape, value.dtype, block, offset)[...] = value
        return block
