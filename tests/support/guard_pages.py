"""Memory that may be written, beside pages that may not be touched, so that a stray access is a crash."""

import ctypes
import functools
import mmap

import numpy as np

from einfuse._base.limits import ALIGNMENT, SPARE_BYTES
from einfuse._base.machine_code import object_code
from einfuse._runtime.linker import Library
from einfuse._runtime.systems import CONVENTION
from einfuse._target.host import host_target
from support import guarded, protect

# On Windows, kernels have another calling convention than C's.
_CALLER = f"""define {CONVENTION} i32 @call(ptr %f, ptr %a, ptr %b, ptr %c, ptr %d, ptr %e) nounwind {{
  %status = call i32 %f(ptr %a, ptr %b, ptr %c, ptr %d, ptr %e)
  ret i32 %status
}}"""


@functools.cache
def _caller():
    library = Library([object_code(_CALLER, host_target().triple, host_target().cpu)], is_permanent=True)
    return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 6)(library["call"])


def fenced(shape, dtype, at_end):
    """An array that starts or ends at such a page. Its bytes are all ones, which as a float is NaN."""
    array = guarded(np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize, 255, np.uint8), at_end)
    lead = array.ctypes.data % mmap.PAGESIZE
    protect(array.ctypes.data - lead, lead + array.size, "rw")
    array.flags.writeable = True
    return np.ndarray(shape, dtype, array)


def owned(size, at_end):
    """The memory, and the slack after it."""
    size = -(-size // ALIGNMENT) * ALIGNMENT
    block = fenced([size + SPARE_BYTES], np.uint8, at_end)
    return block, block[size:]


def run_fenced(module, feeds, at_end, shortfall=0):
    """Launches the kernels one by one, as the driver does, but on memory of the test's own."""
    executable = module._compiled()
    (plan,), inputs = executable.program.plans, [guarded(feeds[feed.name], at_end) for feed in executable.program.feeds]
    sized, weights = executable.sized([array.shape for array in inputs]), executable.weights
    shapes = [(*shape[:-1], shape[-1] - shortfall) if shortfall else shape for shape in sized.result_shapes]
    outputs = {x.name: fenced(shape, x.dtype.numpy, at_end) for x, shape in zip(plan.results, shapes, strict=True)}
    constants = guarded(np.concatenate([weights, np.full(SPARE_BYTES, 255, np.uint8)]), at_end)
    temporaries = [owned(max(x.bytes.evaluate(sized.sizes.get), 0), at_end) for x in plan.temporaries]
    table = [array.ctypes.data for array in (*inputs, *outputs.values())]
    table += [constants.ctypes.data + offset for offset in plan.constants]
    table += [block.ctypes.data for block, _ in temporaries] + [sized.sizes[size] for size in plan.sizes]
    for work in sorted(sized.works, key=lambda work: work.phase):
        scratch, slack = owned(plan.calls[work.call].scratch_bytes.evaluate(sized.sizes.get), at_end)
        call = plan.calls[work.call]
        function, slots = (
            executable.library[plan.codes[call.code].symbol],
            (ctypes.c_int64 * len(call.slots))(*call.slots),
        )
        assert not _caller()(function, (ctypes.c_int64 * len(table))(*table), slots, 0, work.tasks, scratch.ctypes.data)
        assert (slack == 255).all()
    assert all((slack == 255).all() for _, slack in temporaries)
    return outputs
