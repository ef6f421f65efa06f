"""Runs a GPU's kernels in the loop interpreter, which reports races and reads of memory that was never written."""

import math
from unittest import mock

import numpy as np

import einfuse
from einfuse._backends.gpu import backend
from einfuse._backends.gpu.emit import nvrtc
from einfuse._backends.interface import Variant
from einfuse._base.errors import InputError
from einfuse._build import cache, kernels, pipeline
from einfuse._loops.ir import For
from support.loop_interpreter import interpret


def nothing(*_):
    return None


def compile_with_functions(*arguments, assemble=False, schedule=None, **options):
    """A module, and the loop IR of its kernels by symbol. `schedule(kernel)` gives steps in place of the default."""
    functions, source_of = {}, kernels.source_of

    def recording(launch, target):
        symbol, source = source_of(launch, target)
        functions[symbol] = launch.function
        return symbol, source

    assembler = nvrtc.assemble if assemble else lambda *_: nvrtc.Assembled(b"", "", 0, 0)
    schedules = (lambda kernel, _: [Variant(schedule(kernel))]) if schedule else backend.gpu_schedules
    with (
        mock.patch.object(kernels, "source_of", recording),
        mock.patch.object(nvrtc, "assemble", assembler),
        mock.patch.object(backend, "gpu_schedules", schedules),
        mock.patch.object(pipeline, "_MOST_WORKERS", 0),
        mock.patch.multiple(cache, load=nothing, store=nothing, load_kernel=nothing, store_kernel=nothing),
    ):
        return einfuse.compile(*arguments, **options), functions


def length_of(body, sizes):
    """How many statements one thread may run."""

    def trips(x):
        return (x.stop - x.start).evaluate(lambda var: sizes.get(var, 0)) if isinstance(x, For) else 1

    return sum(1 + length_of(getattr(x, "body", ()), sizes) * trips(x) for x in body)


def launch(function, memories, sizes):
    """`memories` are bytes, and each may go on past its buffer."""
    values = dict(zip(function.sizes, sizes, strict=True))
    arrays = {
        buffer.name: memory[: len(memory) // buffer.dtype.bytes * buffer.dtype.bytes].view(buffer.dtype.numpy)
        for buffer, memory in zip(function.buffers, memories, strict=True)
    }
    return interpret(function, arrays, values)


def modelled(*arguments, target="cuda:sm_90", longest=math.inf, **options):
    """As `einfuse.compile(...).run`. A run in which a thread has more than `longest` statements gives None."""
    module, functions = compile_with_functions(*arguments, target=target, **options)
    executable, plan = module._executable, module._executable.program.plans[0]

    def run(feeds):
        arrays = [np.ascontiguousarray(feeds[feed.name]).reshape(np.shape(feeds[feed.name])) for feed in plan.feeds]
        sized = executable.sized([array.shape for array in arrays])
        results = [np.zeros(x, port.dtype.numpy) for x, port in zip(sized.result_shapes, plan.results, strict=True)]
        arena, value = np.full(sized.arena_bytes, 0xFF, np.uint8), sized.sizes.__getitem__
        table = [array.reshape(-1).view(np.uint8) for array in (*arrays, *results)]
        table += [executable.weights[offset:] for offset in plan.constants]
        table += [arena[at:][: x.bytes.evaluate(value)] for at, x in zip(sized.offsets, plan.temporaries, strict=True)]
        table += map(value, plan.sizes)
        calls = [plan.calls[work.call] for work in sorted(sized.works, key=lambda work: work.phase)]
        if sum(length_of(functions[plan.codes[call.code].symbol].body, sized.sizes) for call in calls) > longest:
            return None
        for call in calls:
            function, entries = functions[plan.codes[call.code].symbol], [table[slot] for slot in call.slots]
            if not launch(function, entries[: len(function.buffers)], entries[len(function.buffers) :]):
                raise InputError("an index that comes from the data is out of range")
        return dict(zip(executable.result_names, results, strict=True))

    run.module = module
    return run
