"""What a worker process does: builds schedules of one kernel at a time, runs them on made-up data, and times them."""

import functools
import statistics
import time
from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.limits import ALIGNMENT, SPARE_BYTES
from einfuse._build.kernels import Compiled, Steps, compile_kernel
from einfuse._build.link import link_program
from einfuse._expr.index import Var
from einfuse._fuse.extract import Instance
from einfuse._host.executable import Executable, executable_for
from einfuse._runtime.memory import allocate
from einfuse._search.flush import flush
from einfuse._search.reference import agree, matches_reference
from einfuse._search.task import Outcome, Sizes, Status, Task
from einfuse._tensor.ir import Constant, Input, Program

_NOISE = 1021 * 61  # values, repeated; no tile is likely to share a factor with it
# While a schedule's time is below this share of the default's, it is run for so many seconds in all.
_PATIENCE = ((1.3, 0.008), (1.05, 0.016), (0.99, 0.05))
_WARM_UP_BELOW = 0.003  # seconds
_CAREFUL_SECONDS = 0.15
_HOPELESS = 3
_MOST_TURNS = 100

_defaults: dict[str, list[Compiled]] = {}
_rigs: dict[str, list["_Rig"]] = {}
_built: dict[int, list[Executable]] = {}


@functools.cache
def _noise(dtype: DType, positive: bool) -> Array:
    """Eighths, whose sums are exact in any order. Integers are 0 or 1, since they may be subscripts."""
    draws = np.random.default_rng(0).integers(1 if positive else -8, 9, _NOISE)
    return (draws / 8 if dtype.is_float else draws % 2).astype(dtype.numpy)


class _Rig:
    """A kernel's data at one set of sizes. Results are passed as feeds, so that their padding is known too."""

    def __init__(self, task: Task, sizes: Sizes, positive: bool = False) -> None:
        self.task, self.sizes, kernel = task, sizes, task.kernel
        lengths = [param.size.evaluate(sizes.__getitem__) for param in kernel.params]
        room = [
            (n * x.dtype.bytes + SPARE_BYTES) // ALIGNMENT * ALIGNMENT
            for n, x in zip(lengths, kernel.params, strict=True)
        ]
        block, self.arrays = allocate(sum(room)), dict[str, Array]()
        for place, (param, length) in enumerate(zip(kernel.params, lengths, strict=True)):
            self.arrays[param.name] = np.ndarray(length, param.dtype.numpy, block, sum(room[:place]))
            noise = _noise(param.dtype, positive)
            if param.dtype is DType.INT32 and "dot_bfloat16" in kernel.text and "checked(" not in kernel.text:
                noise = np.repeat(_noise(DType.BFLOAT16, positive), 2)[1:-1].view(np.int32)  # words of two terms
            self.arrays[param.name][:] = np.resize(np.roll(noise, 997 * place), length)
        self.results = [self.arrays[store.param.name] for store in kernel.stores.values()]
        tensors = [
            Constant(x.name, self.arrays[x.name]) if x.constant else Input(x.name, x.shape, x.dtype)
            for x in kernel.params
        ]
        inputs = [tensor for tensor in tensors if isinstance(tensor, Input)]
        self.feeds = [self.arrays[x.name] for x in inputs] + [np.empty((n, 0), np.uint8) for n in sizes.values()]
        self._program = Program((*inputs, *map(_carrier, sizes)), ())
        self._instance = Instance(kernel, tuple(tensors), (task.key,), "")
        self.is_short = False
        self.default = self.link(_defaults[task.key])
        self.expected = [result.copy() for result in self.run_afresh(self.default)]
        self.is_short = self.time(self.default) < _WARM_UP_BELOW
        if not positive and any(np.isnan(x).mean() > 0.1 for x in self.expected if x.size and x.dtype.kind == "f"):
            _Rig.__init__(self, task, sizes, positive=True)

    def link(self, compiled: Sequence[Compiled]) -> Executable:
        task = self.task
        built = link_program(self._program, [self._instance], {task.kernel: compiled}, task.target, task.threads)
        executable = executable_for(*built)
        executable.prepare(self.feeds)
        return executable

    def run_afresh(self, executable: Executable) -> list[Array]:
        for result in self.results:
            result.view(np.uint8).fill(1)
        executable.run_in_place(self.feeds)
        return self.results

    def time(self, executable: Executable) -> float:
        if self.is_short:
            executable.run(self.feeds)  # or it would find its data in the caches of the cores that the last one used
        if self.task.cold:
            flush(executable.weights)
        return span_of(executable.trace(self.feeds).timings)

    def compare(self, executable: Executable, careful: bool) -> tuple[float, float]:
        """Its time over the default's, and the default's. The more it promises, the longer it is given."""
        start, pairs = time.perf_counter(), list[tuple[float, float]]()
        self.default.run(self.feeds)
        while True:
            order = -1 if len(pairs) % 2 else 1
            own, default = [self.time(x) for x in [executable, self.default][::order]][::order]
            pairs.append((own / default, default))
            ratio, spent = statistics.median(pair[0] for pair in pairs), time.perf_counter() - start
            allowed = _CAREFUL_SECONDS if careful else max((x for below, x in _PATIENCE if ratio < below), default=0)
            # One slow run may only mean that a thread lost its core, and short runs cost little beside a build.
            enough = len(pairs) >= (7 if careful else (1 if ratio > _HOPELESS else 3) + 2 * self.is_short)
            if (enough and spent >= allowed) or len(pairs) >= _MOST_TURNS:
                return ratio, statistics.median(pair[1] for pair in pairs)


def _carrier(size: Var) -> Input:
    """An empty feed whose shape gives a size its value."""
    return Input(size.name, [size.index, 0], DType.UINT8)


def span_of(timings: Sequence[tuple[int, int, int]]) -> float:
    """Seconds from the start of a run's first chunk to the end of its last."""
    return max(max((x[2] for x in timings), default=0) - min((x[1] for x in timings), default=0), 1) / 1e9


def prepare(task: Task) -> float:
    """Make this the task that trials are of. Returns about how long its default schedule takes at all its sizes."""
    _built.clear()
    if task.key not in _rigs:
        _rigs.clear()
        if task.key not in _defaults:
            _defaults[task.key] = compile_kernel(task.kernel, task.target, task.threads)
        _rigs[task.key] = [_Rig(task, sizes) for sizes in task.sizes]
    return sum(rig.time(rig.default) for rig in _rigs[task.key])


def build(number: int, steps: Steps) -> None:
    (rigs,) = _rigs.values()
    compiled = compile_kernel(rigs[0].task.kernel, rigs[0].task.target, rigs[0].task.threads, steps)
    _built[number] = [rig.link(compiled) for rig in rigs]


def measure(number: int, careful: bool) -> Outcome:
    """Every schedule must give the default one's results, and if `careful` the interpreter's too."""
    (rigs,) = _rigs.values()
    timed = []
    for rig, executable in zip(rigs, _built.pop(number), strict=True):
        if not all(map(agree, rig.run_afresh(executable), rig.expected)):
            return Outcome(Status.WRONG, detail="its results differ from those of the default schedule")
        if careful and not matches_reference(rig.task.kernel, rig.arrays, rig.sizes):
            return Outcome(Status.WRONG, detail="its results differ from those of the interpreter")
        timed.append(rig.compare(executable, careful))
    ratios, defaults = zip(*timed, strict=True)
    default = statistics.geometric_mean(defaults)
    return Outcome(Status.OK, statistics.geometric_mean(ratios) * default, default, max(ratios))
