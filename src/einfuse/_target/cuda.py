"""The CUDA driver, and the GPU that it offers first. `CUDA_VISIBLE_DEVICES` picks which that is."""

import contextlib
import functools
import importlib
from typing import Any

from einfuse._base.errors import InputError, UnsupportedError
from einfuse._target.gpu import Gpu, cuda


@functools.cache
def bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise UnsupportedError("the target cuda needs the extra `cuda` of einfuse") from None


def call(name: str, *arguments: object) -> Any:
    """The result of a function of the driver, if it has one."""
    try:
        answer = getattr(bindings("driver"), name)(*arguments)
    except RuntimeError as error:  # the driver's library cannot be loaded
        raise UnsupportedError(f"there is no NVIDIA driver on this machine: {error}") from None
    if not answer[0]:
        return answer[1] if len(answer) > 1 else None
    if answer[0].name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise InputError(f"the GPU has too little free memory, in {name}")
    if answer[0].name == "CUDA_ERROR_NO_DEVICE":
        raise UnsupportedError("the NVIDIA driver finds no GPU on this machine")
    raise UnsupportedError(f"the NVIDIA driver failed in {name}: {answer[0].name}")


@functools.cache
def _device() -> Any:
    call("cuInit", 0)
    return call("cuDeviceGet", 0)


@functools.cache
def _primary_context() -> Any:
    """The one that PyTorch and other libraries use too, so that their tensors and streams are valid in it."""
    return call("cuDevicePrimaryCtxRetain", _device())


class context(contextlib.AbstractContextManager[None]):
    """Makes that one current. It is entered at each call, and a class costs less than a generator."""

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", _primary_context())

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")


def present() -> Gpu:
    names = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    keys = (getattr(bindings("driver").CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in names)
    major, minor, processors = (call("cuDeviceGetAttribute", key, _device()) for key in keys)
    return cuda(10 * major + minor, processors)
