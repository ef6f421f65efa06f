"""A compiled program, as users hold it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import textwrap
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from einfuse._base.dtypes import Array
from einfuse._base.errors import Error, InputError, MayBroadcast
from einfuse._base.origins import source_lines, with_names
from einfuse._host.executable import Executable, executable_for
from einfuse._host.ir import HostProgram, ReadSize
from einfuse._host.saved.file import parts_of, write_module
from einfuse._runtime.feeds import converted
from einfuse._runtime.plan import Call, Code, Port, RecordUse
from einfuse._tensor.patterns import estimate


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

    @property
    def explanation(self) -> str:
        """The source lines that it came from, its stages and its loops, in their author's names."""
        call, names = self._call, dict(self._call.names)
        lines = source_lines(call.origins)
        parts = {
            "from": "\n".join(f"{origin}: {lines[origin]}" if origin in lines else origin for origin in call.origins),
            "ends because": call.boundary,
            "stages": with_names(self._code.stages, names),
            "schedule": with_names(self._code.schedule, names),
        }
        return "\n".join(f"{title}:\n{textwrap.indent(text.rstrip(), '  ')}" for title, text in parts.items())

    def __repr__(self) -> str:
        return f"<einfuse.Kernel for {', '.join(self._call.origins)}>"


class Module:
    """Made by `einfuse.compile` or `einfuse.load`. Any number of threads may run it at once."""

    _recipe: Callable[[], Module]  # compiles it again

    def __init__(self, feeds: Sequence[Port], code: Executable | Callable[[list[Array]], Executable]) -> None:
        """`code` is a function of the feeds if their values decide it."""
        self._feeds, self._names = tuple(feeds), [feed.name for feed in feeds]
        self._executable: Executable | None = None
        self._direct: Executable | None = None  # the executable, if it converts its feeds itself
        self._overridable: tuple[str, ...] = ()
        self._overriding: Callable[[tuple[str, ...]], Module] | None = None
        self._broadcasting: Callable[[dict[str, tuple[int, ...]]], Module] | None = None
        self._original: tuple[Sequence[HostProgram], Array] | None = None  # all targets, as before this host chose
        if isinstance(code, Executable):
            self._adopt(code)
        else:
            self._choose = code

    def _adopt(self, executable: Executable) -> None:
        self._executable, self._choose, self._overridable = (
            executable,
            lambda _: executable,
            executable.program.overridable,
        )
        self._direct = executable if executable.converts_feeds else None

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the model's order. Feeds that the program does not read are ignored."""
        executable, values = self._bound(feeds)
        try:
            results = executable.run(values)
        except MayBroadcast as error:
            results = self._unhinted(executable, values, error).run(values)
        return dict(zip(executable.result_names, results, strict=True))

    def __call__(self, *values: Any) -> Any:
        """The outputs for inputs in the model's order: an array if there is one, else a tuple."""
        if len(values) != len(self._feeds):
            raise InputError(
                f"the module takes {len(self._feeds)} inputs ({', '.join(self._names)}), but got {len(values)}"
            )
        executable, arrays = self._chosen(list(values))
        try:
            results = executable.run(arrays)
        except MayBroadcast as error:
            results = self._unhinted(executable, arrays, error).run(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def _run(
        self, feeds: Mapping[str, Any], into: Mapping[str, Array] | None = None, cancel: ctypes.c_int64 | None = None
    ) -> dict[str, Array]:
        """Outputs are written to the arrays in `into`. If `cancel` is ever not 0, the run raises `Cancelled`."""
        executable, values = self._bound(feeds)
        targets = list(map(into.get, executable.result_names)) if into else []
        try:
            results = executable.run_into(values, targets, cancel)
        except MayBroadcast as error:
            results = self._unhinted(executable, values, error).run_into(values, targets, cancel)
        return dict(zip(executable.result_names, results, strict=True))

    def _unhinted(self, executable: Executable, values: list[Any], refusal: MayBroadcast) -> Executable:
        """Extents of one name that meet in a broadcast were compiled as equal. This is the code for any others."""
        if self._broadcasting and executable is self._executable:
            with contextlib.suppress(Error):
                shapes = {name: array.shape for name, array in zip(self._names, self._arrays(values), strict=True)}
                return self._broadcasting(shapes)._compiled()
        raise refusal

    def _bound(self, feeds: Mapping[str, Any]) -> tuple[Executable, list[Any]]:
        try:
            values = [feeds[name] for name in self._names]
        except (KeyError, TypeError, IndexError):
            if not isinstance(feeds, Mapping):
                raise InputError(
                    f"run takes a mapping from input names to arrays, not {type(feeds).__name__}"
                ) from None
            missing = ", ".join(f"{feed.name!r} ({feed})" for feed in self._feeds if feed.name not in feeds)
            raise InputError(f"missing input {missing}; the feeds are {list(feeds)}") from None
        if self._overridable and (other := self._serving(feeds)) is not self:
            return other._bound(feeds)
        return self._chosen(values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the code and the weights to one file, for `einfuse.load`. No reader ever sees a part of it."""
        write_module(path, *self._stored())

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels of a run, in order. With symbolic shapes, those of a run at moderate sizes.

        Those of both sides of a branch are listed, and those of a loop once.
        """
        program = self._compiled().program
        calls = sorted((call for call in program.calls if estimate(call.tasks) > 0), key=lambda call: call.phase)
        return [Kernel(call, program.codes[call.code]) for call in calls]

    @property
    def workspace_bytes(self) -> int:
        """The size of the arena that holds the tensors between kernels. The shapes must be static."""
        executable = self._compiled()
        if executable.program.sizes:
            sizes = ", ".join(map(str, executable.program.sizes))
            raise InputError(f"the workspace depends on the sizes {sizes}; pin them with shapes= to learn it")
        if any(isinstance(step, ReadSize) for step in executable.program.steps):
            raise InputError("the workspace depends on sizes that come from the data")
        return executable.sized([tuple(n.hi for n in feed.shape) for feed in self._feeds]).arena_bytes

    @property
    def records(self) -> RecordUse:
        """How many distinct kernels were `hits` and `misses` in the tuning records, and why any record was `stale`."""
        return self._compiled().program.records

    def _serving(self, feeds: Mapping[str, Any]) -> Module:
        """Inputs with defaults are packed as constants, so feeding any takes another module."""
        if len(feeds) == len(self._feeds) or not (fed := tuple(name for name in self._overridable if name in feeds)):
            return self
        if self._overriding is None:
            raise InputError(
                f"input {fed[0]!r} was compiled with its default value; to feed it, give it a shape in compile"
            )
        return self._overriding(fed)

    def _stored(self) -> tuple[Sequence[HostProgram], Array]:
        return self._original or ([self._compiled().program], self._compiled().weights)

    def _compiled(self) -> Executable:
        if self._executable is None:
            raise InputError("the values of this model's inputs decide its shapes, so it is compiled at each new value")
        return self._executable

    def _arrays(self, values: Sequence[Any]) -> list[Any]:
        return list(map(converted, values, self._feeds))

    def _chosen(self, values: list[Any]) -> tuple[Executable, list[Any]]:
        """The code for these feeds, and the feeds as it takes them."""
        if self._direct:
            return self._direct, values
        arrays = self._arrays(values)
        return self._choose(arrays), arrays

    def __copy__(self) -> Self:
        """It shares the code and the weights. Its series of seeded random numbers start afresh."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        if self._executable:
            twin._adopt(executable_for(self._executable.program, self._executable.weights))
        return twin

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a CPU the pickle holds a saved module, so later releases read it."""
        from einfuse._api.load import load, module_of

        if self._executable is None:
            return self._recipe, ()
        program, weights = self._executable.program, self._executable.weights
        if program.target.is_device:
            return module_of, (program, weights)
        return load, (b"".join(parts_of(*self._stored())),)
