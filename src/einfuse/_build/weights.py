"""Lays out a module's constants in one block, packed as the schedules read them."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import EllipsisType

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.limits import ALIGNMENT
from einfuse._expr.index import Axis, as_index
from einfuse._expr.mapper import Mapper
from einfuse._runtime.memory import allocate, unload
from einfuse._target.host import usable_cores
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Deferred, Stage, Tensor
from einfuse._tensor.patterns import tested_axes
from einfuse._tensor.provenance import Recipe, note_block


class Weights:
    """Constants are numbered in order of first use, so a run reads the block from start to end."""

    def __init__(self) -> None:
        self.offsets: list[int] = []
        self._numbers: dict[object, int] = {}
        self._recipes: list[Recipe] = []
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
        """NumPy copies without the interpreter's lock, so threads share the work."""
        block = allocate(self._size)
        note_block(dict(zip(self.offsets, self._recipes, strict=True)))
        with ThreadPoolExecutor(usable_cores()) as threads:
            copies = []
            for offset, (tensor, operands) in zip(self.offsets, self._recipes, strict=True):
                packed = np.ndarray([extent.hi for extent in tensor.shape], tensor.dtype.numpy, block, offset)
                copies += [threads.submit(_fill, packed[at], part, operands) for at, part in _parts(tensor)]
            for copy in copies:
                copy.result()
        return block


def _fill(packed: Array, tensor: Constant | Stage, operands: Mapping[Tensor, Constant]) -> None:
    if isinstance(tensor, Deferred):
        tensor.fill(packed)
        return
    arrays = {param: constant.array.reshape(-1) for param, constant in operands.items()}
    packed[...] = value = evaluate(tensor, arrays, {})
    for array in (value, *arrays.values()):
        unload(array)


def _parts(tensor: Constant | Stage) -> Iterator[tuple[tuple[slice | EllipsisType, ...], Constant | Stage]]:
    """A pack as its whole panels, which are a strided view of the operand, and its padded one, which is not."""
    tested = [axis for axis in tensor.axes if axis in tested_axes(tensor.body)] if isinstance(tensor, Stage) else []
    if not isinstance(tensor, Stage) or len(tested) < 2 or tested[0].extent.hi < 2:
        yield (...,), tensor
        return
    panel, place = tested[0], tensor.axes.index(tested[0])
    for start, stop in ((0, panel.extent.hi - 1), (panel.extent.hi - 1, panel.extent.hi)):
        own = Axis(panel.name, as_index(stop - start))
        axes, body = list(tensor.axes), Mapper({panel: own.index + start}).expr(tensor.body)
        axes[place] = own
        yield (*[slice(None)] * place, slice(start, stop)), Stage(tensor.name, axes, body)
