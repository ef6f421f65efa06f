"""Element types."""

from __future__ import annotations

import enum
import functools
import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from einfuse._base.errors import UnsupportedError

Array = NDArray[Any]
Number = bool | int | float


class DType(enum.Enum):
    """The type of a tensor's elements. A member's value is its NumPy name."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    # Members are singletons, and Enum's own hash is a slow Python call.
    __hash__ = object.__hash__

    def __init__(self, name: str) -> None:
        like = np.dtype(name.replace("bfloat", "float"))
        self.bytes: int = like.itemsize
        self.bits = 8 * self.bytes
        self.kind: str = like.kind
        self.is_float: bool = self.kind == "f"
        self.is_half: bool = self.is_float and self.bits == 16
        self.is_integer: bool = self.kind in "iu"
        self.is_signed: bool = self.kind == "i"

    def __str__(self) -> str:
        return self.value

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """Importing ml_dtypes can take most of a second, so only bfloat16 pays for it."""
        if self is DType.BFLOAT16:
            importlib.import_module("ml_dtypes")  # gives NumPy the name
        return np.dtype(str(self))

    @property
    def lowest(self) -> Number:
        """The value that no other is below: minus infinity for floats."""
        if self.is_float:
            return -math.inf
        return int(np.iinfo(self.numpy).min) if self.is_integer else False

    @property
    def highest(self) -> Number:
        """The value that no other is above: infinity for floats."""
        if self.is_float:
            return math.inf
        return int(np.iinfo(self.numpy).max) if self.is_integer else True

    @property
    def precision(self) -> int:
        """The bits of a float's significand."""
        return 8 if self is DType.BFLOAT16 else int(np.finfo(self.numpy).nmant) + 1

    @property
    def accumulator(self) -> DType:
        """The type in which arithmetic on this one is done."""
        return DType.FLOAT32 if self.is_half else self

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        """The member for a NumPy type or its name."""
        try:
            return DType(dtype if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name)
        except (TypeError, ValueError):
            known = ", ".join(member.value for member in DType)
            raise UnsupportedError(f"element type {dtype} is not supported; use one of {known}") from None
