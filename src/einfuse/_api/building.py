"""From an opened source to a module: out of the cache, by a build, or by one at each value of the deciding inputs."""

from __future__ import annotations

import functools
import gc
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einfuse._api.load import module_of_fleet, module_type
from einfuse._api.module import Module
from einfuse._api.sources import Shapes, Source, Values
from einfuse._base.dtypes import Array
from einfuse._base.errors import NeedsValues
from einfuse._build import cache
from einfuse._build.settings import Settings
from einfuse._expr.memo import compiling
from einfuse._host.executable import Executable, executable_for
from einfuse._host.ir import HostProgram
from einfuse._runtime.plan import Port
from einfuse._runtime.sizing import bind_sizes

_MOST_SPECIALISATIONS = 64
_LARGE_FILE = 1 << 20  # a worker starts while it is read
_LARGE_WEIGHTS = 1 << 26


def build_module(source: Source, shapes: Shapes, settings: Settings) -> Module:
    try:
        return module_of_fleet(*_built(source, shapes, {}, settings))
    except NeedsValues as need:
        return _specialising_module(source, settings, need)


def _built(source: Source, shapes: Shapes, values: Values, settings: Settings) -> tuple[list[HostProgram], Array]:
    key = {
        "source": source.digest,
        "tuning": settings.tuning,
        "state": settings.state,
        "shapes": sorted(shapes.items()),
        "reading": source.reading,
        "precision": settings.precision,
        "finds_state": settings.finds_state,
        "target": settings.target,
        "others": [(other.target, other.tuning) for other in settings.others],
        "threads": (settings.threads, bool(settings.others) and settings.takes_all_cores),
    }
    entry = None if source.digest is None or values else cache.entry_for(**key)
    with compiling():
        built = cache.load(entry, source.folder) if entry else None
        if built is None:
            settings.report("reading the program")
            files = cache.digests(source.folder, source.files()) if entry else None
            programs, weights = _build(source, shapes, values, settings)
            if weights.size >= _LARGE_WEIGHTS:
                gc.collect()  # cycles hold the source's own weights, whose memory the cache's copy can take
            overridable = _overridable(source, programs[0].feeds)
            built = [replace(x, overridable=overridable) for x in programs], weights
            if entry:
                cache.store(entry, *built, source.folder, files)
    return [replace(x, takes_all_cores=settings.takes_all_cores) for x in built[0]], built[1]


def _build(source: Source, shapes: Shapes, values: Values, settings: Settings) -> tuple[list[HostProgram], Array]:
    from einfuse._build import fleet, pipeline, split
    from einfuse._build.workers import shared_workers

    with shared_workers() as workers:
        pipeline.hire(workers, source.file_bytes >= _LARGE_FILE, settings)
        program = source.load(shapes, values)
        if settings.others:
            return fleet.build_fleet(program, settings)
        only, weights = split.build(program, settings)
    return [only], weights


def _overridable(source: Source, feeds: Sequence[Port]) -> tuple[str, ...]:
    names = {feed.name for feed in feeds}
    return tuple(name for name in source.overridable() if name not in names)


def _specialising_module(source: Source, settings: Settings, need: NeedsValues) -> Module:
    """For a model whose inputs' values decide its shapes or axes: it is compiled at the first call with each."""
    feeds = [Port(name, dtype, shape) for name, dtype, shape in need.inputs]
    deciding = set(need.names)

    @functools.lru_cache(_MOST_SPECIALISATIONS)
    def specialised(feed_shapes: tuple[tuple[int, ...], ...], contents: tuple[bytes | None, ...]) -> Executable:
        bind_sizes(feeds, feed_shapes)
        values = {
            feed.name: np.frombuffer(content, feed.dtype.numpy).reshape(shape)
            for feed, shape, content in zip(feeds, feed_shapes, contents, strict=True)
            if content is not None
        }
        pinned = dict(zip((feed.name for feed in feeds), feed_shapes, strict=True))
        (program,), weights = _built(source, pinned, values, replace(settings, others=()))
        return executable_for(program, weights)

    def choose(arrays: list[Array]) -> Executable:
        # Inside a function or a branch, the need for one value may show only once another is known.
        while True:
            known = frozenset(deciding)
            contents = [x.tobytes() if feed.name in known else None for feed, x in zip(feeds, arrays, strict=True)]
            try:
                return specialised(tuple(array.shape for array in arrays), tuple(contents))
            except NeedsValues as further:
                if known.issuperset(further.names):
                    raise
                deciding.update(further.names)

    module = module_type(settings.target)(feeds, choose)
    module._overridable = _overridable(source, feeds)
    return module
