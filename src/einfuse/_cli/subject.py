"""The model that a command works on: compiled, and with its inputs."""

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from einfuse._api import hub
from einfuse._api.compile import compile_module, settings_for, with_state
from einfuse._api.load import module_of_fleet, with_threads
from einfuse._api.module import Module
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._build.settings import Settings
from einfuse._cli import python_function
from einfuse._cli.feeds import parse_shapes, parse_state, read_arrays
from einfuse._cli.outputs import check_outputs
from einfuse._cli.terminal import compile_progress, counted, duration, plain
from einfuse._expr.index import ZERO, Index
from einfuse._expr.memo import compiling
from einfuse._frontends.boundary import Boundary, Texts, value_name
from einfuse._host.executable import Executable
from einfuse._host.samples import pick_sizes, random_feeds
from einfuse._host.saved.file import is_saved, read_module
from einfuse._runtime.plan import Call, Plan
from einfuse._runtime.sizing import Sized, bind_sizes

Report = dict[str, Any]  # what --json prints
_COSTS = ("tasks", "cycles", "flops", "traffic")


@dataclass
class Subject:
    """`arrays` are the feeds as `executable` takes them. `texts` are the strings among them."""

    name: str
    source: object
    shapes: dict[str, tuple[int, ...]]
    settings: Settings
    module: Module
    executable: Executable
    arrays: list[Array]
    is_random: bool
    compile_seconds: float
    texts: Texts

    @cached_property
    def _launches(self) -> list[tuple[int, Plan, Sized, int]]:
        """Each plan at each of its shapes in a run: the number of its first call, its sizes, and how often it runs."""
        whole = self.executable
        if whole.program.is_one_launch:  # which need not run, and for another processor cannot
            return [(0, whole.program.plans[0], whole.sized([array.shape for array in self.arrays]), 1)]
        return [
            (whole.program.first_calls[part], whole.program.plans[part], whole.sized_plan(part, sizes), count)
            for (part, sizes), count in whole.trace(self.arrays).launches.items()
        ]

    @cached_property
    def launched(self) -> dict[int, Call]:
        """The calls of a run on these feeds, in order, by their places in the plan. Their costs are numbers.

        Those of a call in a loop are totals.
        """
        calls = self.executable.program.calls
        totals = defaultdict[int, dict[str, Any]](lambda: dict.fromkeys(_COSTS, ZERO))
        for first, plan, sized, count in self._launches:
            for work, cost in itertools.product(sorted(sized.works, key=lambda work: work.phase), _COSTS):
                value = getattr(plan.calls[work.call], cost).evaluate(sized.sizes.__getitem__)
                totals[first + work.call][cost] += count * value
        return {number: replace(calls[number], **x) for number, x in totals.items()}

    @property
    def is_on_gpu(self) -> bool:
        return self.settings.target.is_device

    def value(self, cost: Index) -> int:
        return cost.offset

    def report(self) -> Report:
        feeds = zip(self.executable.program.feeds, self.arrays, strict=True)
        sizes = bind_sizes(self.executable.program.feeds, [array.shape for array in self.arrays])
        arenas = [sized.arena_bytes for _, _, sized, _ in self._launches]
        return {
            "threads": None if self.is_on_gpu else self.settings.threads,
            "compile_seconds": self.compile_seconds,
            "random_inputs": self.is_random,
            "inputs": {
                value_name(feed.name): {"dtype": str(array.dtype), "shape": array.shape} for feed, array in feeds
            },
            "sizes": {size.name: value for size, value in sizes.items()},
            "kernel_count": len(self.launched),
            "records": self.executable.program.records._asdict(),
            "workspace_bytes": max(arenas, default=0),
        }


def open_model(
    model: str,
    shapes: dict[str, tuple[int, ...]],
    feeds: Mapping[str, Array] | None,
    inputs: Sequence[Path | None],
    outputs: Sequence[Path | None],
) -> tuple[object, dict[str, tuple[int, ...]]]:
    """What to compile, and the shapes that are still to be pinned."""
    if function := python_function.FORM.fullmatch(model):
        check_outputs(model, [*inputs, Path(function[1])], outputs)
        return python_function.traced(model, shapes, feeds), {}
    source = hub.download(model) if model.startswith(hub.PREFIX) else model
    check_outputs(source, inputs, outputs)
    return source, shapes


def prepare(
    model: str,
    inputs: Path | None,
    shape_options: Sequence[str],
    target: Sequence[str] | None,
    threads: int | None,
    records: Path | None = None,
    outputs: Sequence[Path | None] = (),
    state: Sequence[str] = (),
    precision: str = "highest",
) -> Subject:
    shapes, feeds = parse_shapes(shape_options), read_arrays(inputs) if inputs else None
    settings = settings_for(target or "cpu", threads, records=records, precision=precision)
    settings = with_state(settings, parse_state(state))
    source, shapes = open_model(model, shapes, feeds, [inputs, records], outputs)
    texts: Texts = {}
    with compile_progress() as progress:
        start = time.perf_counter()
        if isinstance(source, str | Path) and is_saved(source):
            if shapes or records or state or target or settings.precision:
                raise InputError(f"{source} is already compiled, so it takes no options of compiling")
            with compiling():
                programs, stored = read_module(source)
            module = module_of_fleet([with_threads(x, threads) if threads else x for x in programs], stored)
            settings = Settings(module._compiled().program.target, module._compiled().program.threads)
        else:
            module = compile_module(source, shapes, replace(settings, progress=progress))
        module = module._serving(feeds) if feeds else module
        seconds = time.perf_counter() - start
        if feeds is None:
            if module._executable is None:
                raise InputError("the values of this model's inputs decide its shapes; give them with --inputs")
            feeds = random_feeds(module._feeds, pick_sizes(module._executable.program))
        else:
            feeds = Boundary(feed.name for feed in module._feeds).encode(feeds, texts)
        if missing := [f"{feed.name!r} ({feed})" for feed in module._feeds if feed.name not in feeds]:
            raise InputError(f"{inputs} lacks the input {', '.join(missing)}; it holds {list(feeds)}")
        arrays = module._arrays([feeds[feed.name] for feed in module._feeds])
        start = time.perf_counter()
        executable = module._choose(arrays)  # compiles now, if the values decide the shapes
        seconds += time.perf_counter() - start
    return Subject(
        str(source) if isinstance(source, Path) else model,
        source,
        shapes,
        settings,
        module,
        executable,
        arrays,
        inputs is None,
        seconds,
        texts,
    )


def print_preamble(report: Report) -> None:
    kernels = counted(report["kernel_count"], "kernel")
    threads = counted(report["threads"], "thread") if report["threads"] else "a GPU"
    print(f"Ready in {duration(report['compile_seconds'])}: {kernels} for {threads}.")
    inputs = [f"{name} {feed['dtype']}{list(feed['shape'])}" for name, feed in report["inputs"].items()]
    print(plain(f"{'Random inputs' if report['random_inputs'] else 'Inputs'}: {', '.join(inputs) or 'none'}"))
    if sizes := ", ".join(f"{name}={value}" for name, value in report["sizes"].items()):
        print(
            plain(f"Picked the sizes {sizes}; --shape pins others." if report["random_inputs"] else f"Sizes: {sizes}")
        )
