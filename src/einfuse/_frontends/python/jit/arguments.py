"""The arguments of one call."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from einfuse._base.arrays import shared_array
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._frontends.python.jit.trees import flatten, paths
from einfuse._frontends.python.jit.watch import IMMUTABLE
from einfuse._frontends.python.operands import check_plain
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor

_FLOATS = (float, np.float32, np.float64)


class Arguments:
    """`arrays` and `floats` are keyed by their places among the `leaves`. The `signature` has all the rest."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: list[Any] = []
        self.structure: Any = flatten((args, kwargs), self.leaves)
        self.arrays: dict[int, Array] = {}
        self.floats: dict[int, Any] = {}
        self.objects: list[object] = []
        self.has_torch = self.has_tensors = False
        self.signature = self.structure, tuple(map(self._sorted, range(len(self.leaves)), self.leaves))
        self.shapes = tuple([array.shape for array in self.arrays.values()])

    def _sorted(self, place: int, leaf: Any) -> object:
        kind = type(leaf)
        if kind is np.ndarray or hasattr(kind, "__dlpack__"):
            array = self.arrays[place] = leaf if kind is np.ndarray else self._array(leaf)
            return array.dtype, array.ndim, array.flags.c_contiguous
        if kind in _FLOATS:
            self.floats[place] = leaf
            return kind.__name__
        if isinstance(leaf, IMMUTABLE):
            return kind, repr(leaf)
        self.has_tensors |= kind is Tensor or kind is Size
        self.objects.append(leaf)
        return id(leaf)

    def _array(self, leaf: Any) -> Array:
        check_plain(leaf)
        self.has_torch |= "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].Tensor)
        try:
            return np.asarray(shared_array(leaf))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"an argument cannot be read as an array: {error}") from None

    def names(self, function: Callable[..., Any]) -> list[str]:
        """A distinct identifier for each leaf, from the function's parameters."""
        (_, _, positional), (_, keywords, named) = self.structure[2]
        try:
            parameters = list(inspect.signature(function).parameters)
        except ValueError:
            parameters = []
        starts = [parameters[place] if place < len(parameters) else "args" for place in range(len(positional))]
        pairs = zip([*starts, *keywords], positional + named, strict=True)
        found = [re.sub(r"\W", "_", path) for start, part in pairs for path in paths(part, start)]
        return found if len(set(found)) == len(found) else [f"{name}_{place}" for place, name in enumerate(found)]
