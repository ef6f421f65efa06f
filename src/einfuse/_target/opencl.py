"""The OpenCL device of this machine: the one that `PYOPENCL_CTX` names, or else the first GPU, or else the first."""

import functools
import importlib
import os
from typing import Any

from einfuse._base.errors import UnsupportedError
from einfuse._target.gpu import Dialect, Gpu


def library() -> Any:
    try:
        return importlib.import_module("pyopencl")
    except ImportError:
        raise UnsupportedError("the target opencl needs the extra `opencl` of einfuse") from None


@functools.cache
def device() -> Any:
    cl = library()
    try:
        if "PYOPENCL_CTX" in os.environ:
            return cl.choose_devices(interactive=False)[0]
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except (cl.Error, RuntimeError) as error:
        raise UnsupportedError(f"there is no OpenCL driver on this machine, or no such device: {error}") from None
    if not devices:
        raise UnsupportedError("the OpenCL drivers find no device on this machine")
    return max(devices, key=lambda device: bool(device.type & cl.device_type.GPU))


def present() -> Gpu:
    found = device()
    return Gpu(
        Dialect.OPENCL, found.name.strip(), found.max_compute_units, found.max_work_group_size, found.local_mem_size
    )
