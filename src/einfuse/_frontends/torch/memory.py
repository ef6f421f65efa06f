"""How tensors lie in memory, and their passage to and from NumPy, which copies nothing."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import UnsupportedError
from einfuse._frontends.torch.sizes import examples

_ALL_MEMORY = ctypes.c_char * (1 << 46)
_BYTES = memoryview((ctypes.c_char * (1 << 57)).from_address(1)).cast("B")


@functools.cache
def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return DType(name := str(dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"a tensor is {name}") from None


def check_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor whose elements cannot be read from this process's memory as they are."""
    dtype_of(tensor.dtype)
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"a tensor is on {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_neg() or tensor._is_zerotensor():
        raise UnsupportedError("a tensor is sparse, or not stored as it is")


def axis_order(tensor: torch.Tensor) -> tuple[list[int], bool]:
    """The axes from outermost to innermost, and whether in that order the elements lie one after another."""
    numbers = examples([*tensor.shape, *tensor.stride()])
    shape, strides = numbers[: tensor.ndim], numbers[tensor.ndim :]
    if 0 in shape:
        return list(range(tensor.ndim)), True
    moving = sorted((axis for axis, extent in enumerate(shape) if extent != 1), key=strides.__getitem__)
    is_dense, expected = True, 1
    for axis in moving:
        is_dense, expected = is_dense and strides[axis] == expected, expected * shape[axis]
    return [axis if extent == 1 else moving.pop() for axis, extent in enumerate(shape)], is_dense


def span(tensor: torch.Tensor) -> Any:
    """How many elements there are from the first to the last, for a tensor that is not empty."""
    return 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))


def check_stored(tensor: torch.Tensor) -> None:
    """Offloading shrinks a tensor's storage and leaves its shape."""
    size = tensor.numel() if tensor.is_contiguous() else tensor.numel() and span(tensor)
    if size and (tensor.storage_offset() + size) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise RuntimeError(f"a tensor of shape {list(tensor.shape)} does not fit in its storage, which was resized")


def memory_at(start: int, end: int) -> memoryview:
    return _BYTES[start - 1 : end - 1]


def array_at(tensor: torch.Tensor, shape: Any, strides: Any = None) -> Array:
    """The memory from the tensor's first element on. The caller keeps the tensor alive.

    `Tensor.numpy` would ask for write access, and leave the storage unable to grow.
    """
    check_stored(tensor)
    memory: Any = _ALL_MEMORY.from_address(tensor.const_data_ptr())
    return np.ndarray(shape, dtype_of(tensor.dtype).numpy, memory, 0, strides)


def as_array(tensor: torch.Tensor) -> Array:
    strides = None if tensor.is_contiguous() else [stride * tensor.itemsize for stride in tensor.stride()]
    return array_at(tensor, tensor.shape, strides)
