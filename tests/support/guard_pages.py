"""Memory that may be written, beside pages that may not be touched, so that a stray access is a crash."""

import ctypes
import mmap

import numpy as np

from einfuse._base.limits import ALIGNMENT, SPARE_BYTES
from support import guarded

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)


def fenced(shape, dtype, at_end):
    """An array that starts or ends at such a page. Its bytes are all ones, which as a float is NaN."""
    array = guarded(np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize, 255, np.uint8), at_end)
    protect, lead = ctypes.CDLL(None).mprotect, array.ctypes.data % mmap.PAGESIZE
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    assert protect(array.ctypes.data - lead, lead + array.size, mmap.PROT_READ | mmap.PROT_WRITE) == 0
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
    (plan,), inputs = executable.plan.plans, [guarded(feeds[feed.name], at_end) for feed in executable.plan.feeds]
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
        assert not KERNEL(function)((ctypes.c_int64 * len(table))(*table), slots, 0, work.tasks, scratch.ctypes.data)
        assert (slack == 255).all()
    assert all((slack == 255).all() for _, slack in temporaries)
    return outputs
