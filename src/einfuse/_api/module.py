"""A compiled program, as users hold it."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._runtime.hosted import Hosted, Runnable
from einfuse._runtime.plan import Call, Code, Port, RecordUse
from einfuse._runtime.saved.file import write_module
from einfuse._tensor.patterns import estimate

_PLAIN_KINDS = {"b": "b", "i": "iu", "u": "iu", "f": "biuf"}  # the Python numbers that each kind of feed takes


class Kernel:
    """One parallel loop nest that a run launches."""

    def __init__(self, call: Call, code: Code) -> None:
        self._call, self._code = call, code

    @property
    def schedule(self) -> str:
        """Its loop nest, as text."""
        return self._code.schedule

    @property
    def source(self) -> str:
        """Its LLVM IR, CUDA C or OpenCL C."""
        return zlib.decompress(self._code.source).decode()

    @property
    def binary(self) -> bytes:
        """Its machine code, as an object file or a cubin. An OpenCL driver is given the source instead."""
        return self._code.binary

    def __repr__(self) -> str:
        return f"<einfuse.Kernel for {', '.join(self._call.origins)}>"


class Module:
    """Made by `einfuse.compile` or `einfuse.load`. Any number of threads may run it at once."""

    def __init__(self, feeds: Sequence[Port], choose: Callable[[list[Array]], Runnable], executable: Runnable | None):
        """`choose` gives the code for these feeds. Unless their values matter, that is always `executable`."""
        self._feeds, self._choose, self._executable = tuple(feeds), choose, executable
        self._types = [feed.dtype.numpy for feed in feeds]
        self._overridable = executable.plan.overridable if executable else ()
        self._overriding: Callable[[tuple[str, ...]], Module] | None = None

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the model's order. Feeds that the program does not read are ignored."""
        try:
            values = [feeds[feed.name] for feed in self._feeds]
        except (KeyError, TypeError, IndexError):
            if not isinstance(feeds, Mapping):
                raise InputError(
                    f"run takes a mapping from input names to arrays, not {type(feeds).__name__}"
                ) from None
            missing = ", ".join(f"{feed.name!r} ({feed})" for feed in self._feeds if feed.name not in feeds)
            raise InputError(f"missing input {missing}; the feeds are {list(feeds)}") from None
        if self._overridable and (other := self._serving(feeds)) is not self:
            return Module.run(other, feeds)
        arrays = self._arrays(values)
        executable = self._choose(arrays)
        return dict(zip(executable.result_names, self._results(executable, arrays), strict=True))

    def __call__(self, *values: Any) -> Any:
        """The outputs for inputs in the model's order: an array if there is one, else a tuple."""
        if len(values) != len(self._feeds):
            names = ", ".join(feed.name for feed in self._feeds)
            raise InputError(f"the module takes {len(self._feeds)} inputs ({names}), but got {len(values)}")
        arrays = self._arrays(values)
        results = self._results(self._choose(arrays), arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the code and the weights to one file, for `einfuse.load`. No reader ever sees a part of it."""
        executable = self._compiled()
        write_module(path, executable.plan, executable.weights)

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels of a run, in order. With symbolic shapes, those of a run at moderate sizes.

        Those of both sides of a branch are listed, and those of a loop once.
        """
        plan = self._compiled().plan
        calls = sorted((call for call in plan.calls if estimate(call.tasks) > 0), key=lambda call: call.phase)
        return [Kernel(call, plan.codes[call.code]) for call in calls]

    @property
    def workspace_bytes(self) -> int:
        """The size of the arena that holds the tensors between kernels. The shapes must be static."""
        executable = self._compiled()
        if executable.plan.sizes:
            sizes = ", ".join(map(str, executable.plan.sizes))
            raise InputError(f"the workspace depends on the sizes {sizes}; pin them with shapes= to learn it")
        if isinstance(executable, Hosted) and any(plan.sizes for plan in executable.plan.plans):
            raise InputError("the workspace depends on sizes that come from the data")
        return executable.sized([tuple(n.hi for n in feed.shape) for feed in self._feeds]).arena_bytes

    @property
    def records(self) -> RecordUse:
        """How many distinct kernels were `hits` and `misses` in the tuning records, and why any record was `stale`."""
        return self._compiled().plan.records

    def _serving(self, feeds: Mapping[str, Any]) -> Module:
        """Inputs with defaults are packed as constants, so feeding any takes another module."""
        if len(feeds) == len(self._feeds) or not (fed := tuple(name for name in self._overridable if name in feeds)):
            return self
        if self._overriding is None:
            raise InputError(
                f"input {fed[0]!r} was compiled with its default value; to feed it, give it a shape in compile"
            )
        return self._overriding(fed)

    def _compiled(self) -> Runnable:
        if self._executable is None:
            raise InputError("the values of this model's inputs decide its shapes, so it is compiled at each new value")
        return self._executable

    def _results(self, executable: Runnable, arrays: list[Array]) -> list[Array]:
        return executable.run(arrays)

    def _arrays(self, values: Sequence[Any]) -> list[Array]:
        return [
            value
            if type(value) is np.ndarray
            and value.dtype == dtype
            and (flags := value.flags).c_contiguous
            and flags.aligned
            else converted(value, feed)
            for value, dtype, feed in zip(values, self._types, self._feeds, strict=True)
        ]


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
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = np.from_dlpack(with_sign(value))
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
