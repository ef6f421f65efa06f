"""Turns what callers feed into arrays that kernels can read."""

from typing import Any

import numpy as np

from einfuse._base.arrays import shared_array
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._runtime.plan import Port

_PLAIN_KINDS = {"b": "b", "i": "iu", "u": "iu", "f": "biuf"}  # the Python numbers that each kind of feed takes


def with_sign(value: Any) -> Any:
    """PyTorch may only note that a tensor is negated, and DLPack does not carry the note."""
    return value.resolve_neg() if hasattr(value, "resolve_neg") else value


def _check_range(array: Array, feed: Port) -> None:
    """NumPy checks the Python integers in a list, but wraps its arrays and its own scalars."""
    for extreme in (int(array.min()), int(array.max())) if array.size and feed.dtype.is_integer else ():
        if not feed.dtype.lowest <= extreme <= feed.dtype.highest:
            raise OverflowError(f"{extreme} is out of bounds for {feed.dtype}")


def converted(value: Any, feed: Port) -> Array:
    """A contiguous array, which shares the value's memory where it can. Only plain Python numbers change type."""
    if (
        type(value) is np.ndarray
        and value.dtype == feed.dtype.numpy
        and (flags := value.flags).c_contiguous
        and flags.aligned
    ):
        return value
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = shared_array(value)
        else:
            array = np.asarray(value)
            is_plain = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
            if is_plain and (not array.size or array.dtype.kind in _PLAIN_KINDS[feed.dtype.kind]):
                _check_range(array, feed)
                array = np.asarray(value, feed.dtype.numpy)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input {feed.name!r} cannot be read as an array: {error}") from None
    if array.dtype.newbyteorder("=") != feed.dtype.numpy:
        raise InputError(f"input {feed.name!r} must be {feed}, but its type is {array.dtype}")
    return np.require(array, feed.dtype.numpy, ["C", "A", "E"])
