"""Arrays in a CUDA device's memory, which come and go through DLPack without copies."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._runtime.gpu.cuda_objects import DEFAULT_STREAM, Owned, StreamMemory
from einfuse._target.cuda import call, context

_CUDA = 2  # DLPack's number for this kind of device
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_ALIGNMENT = 16
_NO_WAITING = -1


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, with which a capsule's contents begin."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceArray:
    """A row-major array on the GPU. `torch.from_dlpack` and its like take it as it is; `numpy.asarray` copies it."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: DType, owner: object, ready: Owned | None) -> None:
        self._address, self.shape, self._dtype, self._owner, self._ready = address, shape, dtype, owner, ready

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(
        self, *, stream: int | None = None, dl_device: object = None, copy: bool | None = None, **_: object
    ) -> Any:
        """NumPy makes the capsule, and keeps this array alive for it. It never reads from the address."""
        if copy or dl_device not in (None, (_CUDA, 0)):
            raise BufferError("a DeviceArray is exported only as it is; numpy.asarray copies it to the host")
        if stream != _NO_WAITING:
            self._hand_to(stream or DEFAULT_STREAM)
        capsule = np.asarray(_Address(self)).__dlpack__()
        tensor, kind = _contents(capsule, b"dltensor").contents, str(self._dtype).rstrip("0123456789")
        tensor.device_type, tensor.code = _CUDA, next(code for code, name in _KINDS.items() if name == kind)
        return capsule

    def _hand_to(self, stream: int) -> None:
        if self._ready is not None and isinstance(self._owner, StreamMemory) and self._owner.hand_to(stream):
            with context():
                call("cuStreamWaitEvent", stream, self._ready.handle, 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be seen on the host without a copy")
        return np.asarray(_downloaded(self._address, math.prod(self.shape), self._dtype).reshape(self.shape), dtype)

    def __repr__(self) -> str:
        return f"<einfuse array {self._dtype}{list(self.shape)} on the GPU>"


class _Address:
    def __init__(self, array: DeviceArray) -> None:
        self.array, kind = array, f"<u{array._dtype.bytes}"
        self.__array_interface__ = {
            "shape": array.shape,
            "typestr": kind,
            "data": (array._address, False),
            "version": 3,
        }


def _downloaded(address: int, count: int, dtype: DType) -> Array:
    array = np.empty(count, dtype.numpy)
    if count:
        with context():
            call("cuCtxSynchronize")
            call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    return array


def is_on_device(value: object) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA


@functools.cache
def _dtype_of(code: int, bits: int, lanes: int) -> DType:
    kind = _KINDS.get(code if lanes == 1 else -1, f"code {code} of ")
    return DType.of(kind if kind == "bool" else f"{kind}{bits}")


def borrow(value: Any, stream: int) -> DeviceArray | Array:
    """The value, ready for work on the stream. One that is not aligned and row-major comes as a copy on the host."""
    if isinstance(value, DeviceArray):
        value._hand_to(stream)
        return value
    capsule = value.__dlpack__(stream=stream)
    tensor = _contents(capsule, b"dltensor").contents
    if tensor.device_id:
        raise ValueError(f"it is on GPU {tensor.device_id}, and einfuse uses the first that is visible")
    dtype = _dtype_of(tensor.code, tensor.bits, tensor.lanes)
    address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    in_order = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = tensor.strides[: tensor.ndim] if tensor.strides else in_order
    is_dense = all(n == 1 or given == due for n, given, due in zip(shape, strides, in_order, strict=True))
    if 0 in shape or (is_dense and address % _ALIGNMENT == 0):
        return DeviceArray(address, shape, dtype, capsule, None)
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = _downloaded(address - before * dtype.bytes, sum(map(abs, reaches)) + 1, dtype)
    return np.ndarray(
        shape, dtype.numpy, span.view(np.uint8), before * dtype.bytes, [x * dtype.bytes for x in strides]
    ).copy()
