"""`einfuse.tune`."""

import contextlib
import importlib.util
import math
import numbers
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from einfuse._api.compile import checked_shapes, settings_for
from einfuse._api.sources import open_source
from einfuse._backends.registry import backend_for
from einfuse._base.errors import InputError, NeedsValues, UnsupportedError
from einfuse._build.tuning import records_path
from einfuse._expr.memo import compiling
from einfuse._runtime.feeds import converted
from einfuse._runtime.plan import Port
from einfuse._schedule.records import append_records, read_records
from einfuse._search.machine import LocalMachine, Machines
from einfuse._search.tuner import Tuner, TuningResult, Watcher

Samples = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def tune(
    source: object,
    seconds: float = 120,
    records: str | os.PathLike[str] = "tuning.jsonl",
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str = "cpu",
    threads: int | None = None,
    *,
    inputs: Samples | None = None,
    cluster: str | None = None,
    precision: str = "highest",
    tolerance: float | None = None,
) -> TuningResult:
    """Search for faster schedules for about `seconds`, and add them to the file `records`.

    Pass that file to `einfuse.compile` with the same `source`, `shapes`, `target` and `threads`. The model is timed on
    `inputs`, or else on random ones. `cluster` is the address of a Ray cluster to run the trials on.
    With a `tolerance` in place of a `precision`, each contraction's is picked so that outputs stay within that share of
    their largest value. That needs real `inputs`, which may be a list of several.
    After an interrupt, what was found is checked and kept before it is raised again. Another call resumes.
    """
    result = tune_watched(
        source, seconds, records, shapes, target, threads, inputs, cluster, lambda *_: None, precision, tolerance
    )
    if result.interrupted:
        raise KeyboardInterrupt
    return result


def tune_watched(
    source: object,
    seconds: float,
    records: object,
    shapes: Mapping[str, Sequence[int]] | None,
    target: str,
    threads: int | None,
    inputs: Samples | None,
    cluster: str | None,
    watch: Watcher,
    precision: str = "highest",
    tolerance: float | None = None,
) -> TuningResult:
    start, settings, path = time.monotonic(), settings_for(target, threads, precision=precision), records_path(records)
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise InputError(f"seconds must be a positive number, not {seconds!r}")
    samples = [inputs] if isinstance(inputs, Mapping) else list(inputs or ())
    if not all(isinstance(sample, Mapping) for sample in samples):
        raise InputError("inputs must map names to arrays, or be a list of such mappings")
    if tolerance is not None:
        if not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < 1:
            raise InputError(f"tolerance must be a number between 0 and 1, not {tolerance!r}")
        if settings.precision or not samples:
            raise InputError("a tolerance needs real inputs to measure errors on, and takes the place of a precision")
    if cluster is None and (reason := backend_for(settings.target).mismatch(settings.threads)):
        raise InputError(f"this machine cannot time kernels for the target {target!r}: {reason}")
    if importlib.util.find_spec("lightgbm") is None:
        raise UnsupportedError("tuning needs LightGBM: install the extra `tune` of einfuse")
    if cluster is not None and importlib.util.find_spec("ray") is None:
        raise UnsupportedError("tuning on a cluster needs Ray: install the extra `cluster` of einfuse")
    opened, pinned = open_source(source, settings.target), checked_shapes(shapes)
    earlier = read_records(path) if path.exists() else []
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(contextlib.closing(LocalMachine()))
        stack.enter_context(compiling())
        try:
            program = opened.load(pinned, {})
        except NeedsValues as need:
            raise UnsupportedError(f"a model whose input values decide its shapes cannot be tuned: {need}") from None
        for sample in samples:
            if missing := [feed.name for feed in program.inputs if feed.name not in sample]:
                raise InputError(f"the inputs lack {', '.join(map(repr, missing))}; they are {list(sample)}")
        feeds = [[converted(one[x.name], Port(x.name, x.dtype, x.shape)) for x in program.inputs] for one in samples]
        append_records(path, [])
        machines: Machines = local
        notes: list[str] = []
        if cluster is not None:
            from einfuse._search.cluster import Cluster

            machines = remote = stack.enter_context(
                contextlib.closing(Cluster(cluster, settings.target, settings.threads))
            )
            notes = remote.notes
        result = Tuner(program, settings, path, earlier, (local, machines), (start, float(seconds)), watch).run(
            feeds, tolerance
        )
        result.notes.extend(notes)
        return result
