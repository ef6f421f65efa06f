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
from einfuse._base.errors import InputError, NeedsValues, UnsupportedError
from einfuse._build.tuning import records_path
from einfuse._expr.memo import compiling
from einfuse._runtime.feeds import converted
from einfuse._runtime.plan import Port
from einfuse._schedule.records import append_records, read_records
from einfuse._search.machine import LocalMachine, Machines, mismatch
from einfuse._search.tuner import Tuner, TuningResult, Watcher


def tune(
    source: object,
    seconds: float = 120,
    records: str | os.PathLike[str] = "tuning.jsonl",
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str = "cpu",
    threads: int | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    cluster: str | None = None,
) -> TuningResult:
    """Search for faster schedules for about `seconds`, and add them to the file `records`.

    Pass that file to `einfuse.compile` with the same `source`, `shapes`, `target` and `threads`. The model is timed on
    `inputs`, or else on random ones. `cluster` is the address of a Ray cluster to run the trials on.
    After an interrupt, what was found is checked and kept before it is raised again. Another call resumes.
    """
    result = tune_watched(source, seconds, records, shapes, target, threads, inputs, cluster, lambda *_: None)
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
    inputs: Mapping[str, Any] | None,
    cluster: str | None,
    watch: Watcher,
) -> TuningResult:
    start, settings, path = time.monotonic(), settings_for(target, threads), records_path(records)
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise InputError(f"seconds must be a positive number, not {seconds!r}")
    if cluster is None and (reason := mismatch(settings.target, settings.threads)):
        raise InputError(f"this machine cannot time kernels for the target {target!r}: {reason}")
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
        feeds = None
        if inputs is not None:
            if missing := [feed.name for feed in program.inputs if feed.name not in inputs]:
                raise InputError(f"the inputs lack {', '.join(map(repr, missing))}; they are {list(inputs)}")
            feeds = [converted(inputs[x.name], Port(x.name, x.dtype, x.shape)) for x in program.inputs]
        append_records(path, [])
        machines: Machines = local
        notes: list[str] = []
        if cluster is not None:
            from einfuse._search.cluster import Cluster

            machines = remote = stack.enter_context(
                contextlib.closing(Cluster(cluster, settings.target, settings.threads))
            )
            notes = remote.notes
        result = Tuner(program, settings, path, earlier, (local, machines), (start, float(seconds)), watch).run(feeds)
        result.notes.extend(notes)
        return result
