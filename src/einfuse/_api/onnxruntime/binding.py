"""`OrtValue` and `IOBinding`: arrays in this process's memory, and those that a run reads and writes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError


def _check_device(name: str) -> None:
    if name != "cpu":
        raise UnsupportedError(f"values are bound in the CPU's memory, not in that of {name!r}")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """A NumPy type, or ONNX's number for one."""
    import onnx

    return (
        onnx.helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    )


def _array_at(name: str, element_type: Any, shape: Sequence[int] | None, address: int) -> Array:
    if element_type is None or shape is None or min(shape, default=0) < 0 or (all(shape) and not address):
        raise InputError(f"binding {name!r} to memory takes a type, a shape and an address")
    dtype = _dtype(element_type)
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or 1)
    return np.ndarray(tuple(shape), dtype, memory)


class OrtValue:
    """Shares the memory of what it is made from."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls.ortvalue_from_numpy(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not self.is_tensor():
            raise InputError("the value is not a tensor")
        return np.asarray(self._value)

    def update_inplace(self, data: Any) -> None:
        new = np.asarray(data)
        if (new.size, new.dtype) != (self._value.size, self._value.dtype):
            raise InputError(f"{new.dtype}{list(new.shape)} does not fit {self._value.dtype}{self.shape()}")
        self._value[...] = new.reshape(self._value.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        import onnx

        return int(onnx.helper.np_dtype_to_tensor_dtype(self.numpy().dtype))

    def data_type(self) -> str:
        from einfuse._frontends.onnx.files import name_of

        return f"tensor({name_of(self.element_type())})"

    def data_ptr(self) -> int:
        self._value = np.asarray(self.numpy(), order="C")  # a cache that grows in place has gaps
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


class IOBinding:
    """An output that is bound to memory is written there. Any other gets a new array at each run."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Array | None] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(name, element_type, shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue._value

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        self._outputs[name] = None if buffer_ptr is None else _array_at(name, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [OrtValue(self._results.get(name, bound)) for name, bound in self._outputs.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.numpy().copy() if x.is_tensor() else x._value for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A run has finished with all memory when it returns."""

    synchronize_outputs = synchronize_inputs
