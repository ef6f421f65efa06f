"""A module for a CUDA target, which also takes arrays on the device, and a stream."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einfuse._api.module import Module
from einfuse._base.errors import InputError
from einfuse._runtime.feeds import converted, with_sign
from einfuse._runtime.gpu.arrays import borrow, is_on_device
from einfuse._runtime.gpu.cuda_objects import DEFAULT_STREAM, current_stream
from einfuse._runtime.plan import Port


class CudaModule(Module):
    """`stream` is a handle, or an object with `__cuda_stream__` or `cuda_stream`, such as PyTorch's."""

    def run(self, feeds: Mapping[str, Any], stream: Any = None) -> dict[str, Any]:
        with _on(stream):
            return super().run(feeds)

    def __call__(self, *values: Any, stream: Any = None) -> Any:
        with _on(stream):
            return super().__call__(*values)

    def _arrays(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(values, self._feeds, strict=True)
        return [self._borrowed(value, feed) if is_on_device(value) else converted(value, feed) for value, feed in pairs]

    def _borrowed(self, value: Any, feed: Port) -> Any:
        """A model that needs the host between its kernels gets a copy there."""
        try:
            array = borrow(with_sign(value), current_stream.get())
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"input {feed.name!r} cannot be read as an array: {error}") from None
        if array.dtype != feed.dtype.numpy:
            raise InputError(f"input {feed.name!r} must be {feed}, but its type is {array.dtype}")
        return array if self._executable and self._executable.program.is_one_launch else np.asarray(array)


class _on(contextlib.AbstractContextManager[None]):
    def __init__(self, stream: Any) -> None:
        handle = (
            stream.__cuda_stream__()[1]
            if hasattr(stream, "__cuda_stream__")
            else getattr(stream, "cuda_stream", stream)
        )
        try:
            self._token = current_stream.set(operator.index(handle or DEFAULT_STREAM))
        except TypeError:
            raise InputError(f"stream must be a CUDA stream or its handle, not {stream!r}") from None

    def __exit__(self, *_: object) -> None:
        current_stream.reset(self._token)
