"""`einfuse.compile`."""

from __future__ import annotations

import functools
import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from einfuse._api.boundary_module import with_boundary
from einfuse._api.building import build_module
from einfuse._api.load import check_threads
from einfuse._api.module import Module
from einfuse._api.sources import AS_IT_IS, Reading, Scheduled, Shapes, Source, Values, open_source
from einfuse._base.errors import InputError
from einfuse._base.precision import Precision
from einfuse._build.settings import Progress, Settings
from einfuse._build.tuning import Tuning, describe_use
from einfuse._expr.memo import compiling
from einfuse._host.fleet import merit
from einfuse._runtime.plan import Port
from einfuse._target.host import default_threads, lacking
from einfuse._target.resolve import resolve_target
from einfuse._tensor.ir import Program

if TYPE_CHECKING:
    import onnx

    from einfuse._frontends.python.functions import Outputs

_MOST_READINGS = 8
_LARGEST_KEPT = 1 << 26  # bytes of a model in memory that a module holds on to, in case it must be compiled again


def compile(
    source: str | os.PathLike[str] | onnx.ModelProto | Outputs | Scheduled,
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str | Sequence[str] = "cpu",
    threads: int | None = None,
    records: str | os.PathLike[str] | None = None,
    *,
    state: Mapping[str, str] | None = None,
    precision: str = "highest",
) -> Module:
    """Compile einstein_v2 text, a path to an ONNX model or to such text, or an `onnx.ModelProto`.

    `shapes` pins the symbolic dimensions of inputs by name; left out, one compile serves every size. `target` is
    `"cpu"` for this host, `"cpu:<LLVM cpu name>"`, `"cuda"`, `"cuda:<architecture>"` or `"opencl"`; or a list of
    processors, for a module that picks the best of them wherever it is loaded. `threads` defaults to the physical cores
    that the process may use.
    `records` is a file that `einfuse.tune` wrote; `Module.records` says how many kernels it served.
    `state` names, for some inputs, the output that appends to each; fed back, that grows in place.
    `precision` is `"highest"`, or permits float32 products in three bfloat16 parts (`"high"`) or in one (`"medium"`).
    Every refusal is an `einfuse.Error`.
    """
    settings = settings_for(target, threads, records=records, precision=precision)
    if not isinstance(source, Scheduled):
        return users_module(with_state(settings, state), records, source, shapes)
    if shapes or state or records is not None or settings.others:
        raise InputError("a Schedule takes its shapes when it is made, and uses one target, and no records or state")
    return source._compile(settings, is_asked=(target, threads) != ("cpu", None))


def users_module(
    settings: Settings,
    records: str | os.PathLike[str] | None,
    source: object,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Module:
    module = compile_module(source, shapes, settings)
    if records is not None and module._executable and (module.records.stale or not module.records.hits):
        warnings.warn(describe_use(module.records, records), stacklevel=3)
    return with_boundary(module)


def settings_for(
    target: str | Sequence[str],
    threads: int | None,
    progress: Progress | None = None,
    records: object = None,
    precision: str = "highest",
) -> Settings:
    """Of several targets, those of the one that suits this host best, with the `others` in them."""
    check_threads(threads)
    names = [target] if isinstance(target, str) or not isinstance(target, Sequence) else target
    targets = list(dict.fromkeys(resolve_target(str(name)) for name in names))
    if not targets or (len(targets) > 1 and any(x.is_device for x in targets)):
        raise InputError(f"a list of targets must name one or more processors, and no GPU, not {target!r}")
    count = 1 if targets[0].is_device else int(threads or default_threads())
    tunings = [Tuning() if records is None else Tuning.read(records, x, count) for x in targets]
    each = [
        Settings(x, count, progress, y, precision=Precision.of(precision))
        for x, y in zip(targets, tunings, strict=True)
    ]
    first, *others = sorted(each, key=lambda x: (not lacking(x.target), merit(x.target)), reverse=True)
    return replace(first, takes_all_cores=threads is None, others=tuple(others))


def compile_module(
    source: object, shapes: Mapping[str, Sequence[int]] | None, settings: Settings, first: Reading = AS_IT_IS
) -> Module:
    opened, pinned = open_source(source, settings.target, first), checked_shapes(shapes)
    if isinstance(source, str | os.PathLike) and opened.folder != Path():  # text is already in memory
        source = Path(source).absolute()

    def reopened(reading: Reading) -> Source:
        return _watched(replace(open_source(source, settings.target, reading), digest=opened.digest), source)

    @functools.lru_cache(_MOST_READINGS)
    def read_as(reading: Reading) -> Module:
        return build_module(reopened(reading), pinned, settings)

    def broadcasting(shapes: Shapes) -> Module:
        """Importing for these shapes takes little time, and refuses them if the model does."""
        if not unhinted:
            with compiling():
                reopened(first).load(shapes, {})
            unhinted.append(read_as(first._replace(takes_hints=False)))
        return unhinted[0]

    module, unhinted = build_module(_watched(opened, source), pinned, settings), list[Module]()
    if module._overridable:
        module._overriding = lambda fed: read_as(first._replace(fed=fed))
    if opened.reading and module._executable and _shares_sizes(module._feeds):
        is_cheap_to_keep = isinstance(source, Path) or module._executable.weights.size < _LARGEST_KEPT
        module._broadcasting = broadcasting if is_cheap_to_keep else None
    if module._executable is None:
        module._recipe = functools.partial(compile_module, source, pinned, replace(settings, progress=None))
    return module


def _shares_sizes(feeds: Sequence[Port]) -> bool:
    extents = [extent for feed in feeds for extent in feed.shape if extent.value is None]
    return len(set(extents)) < len(extents)


def with_state(settings: Settings, state: Mapping[str, str] | None) -> Settings:
    if not state:
        return settings
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise InputError(f"state must map names of inputs to names of outputs, not {state!r}")
    return replace(settings, state=dict(state))


def _watched(opened: Source, source: object) -> Source:
    """A model is read after its digest is taken, for some only at a call. It must not have changed in between."""
    if isinstance(source, str | os.PathLike) and opened.folder == Path():
        return opened

    def load(shapes: Shapes, values: Values) -> Program:
        program = opened.load(shapes, values)
        if open_source(source).digest != opened.digest:
            raise InputError("the model has changed since it was passed to compile; compile it again")
        return program

    return replace(opened, load=load)


def checked_shapes(shapes: Mapping[str, Sequence[int]] | None) -> Shapes:
    try:
        pinned = {name: tuple(map(operator.index, shape)) for name, shape in (shapes or {}).items()}
    except (AttributeError, TypeError):
        raise InputError(f"shapes must map input names to sequences of whole numbers, not {shapes!r}") from None
    for name, shape in pinned.items():
        if min(shape, default=0) < 0:
            raise InputError(f"the shape {list(shape)} given for {name!r} has a negative extent")
    return pinned
