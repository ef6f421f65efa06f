"""The one object file of an export: kernels, thread pool, driver and tables, of which only the C interface shows."""

import enum
import itertools
import string
import zlib
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.limits import ALIGNMENT, MOST_THREADS, SPARE_BYTES
from einfuse._base.machine_code import joined, object_code
from einfuse._runtime import memory, pool, sharing
from einfuse._runtime.export.layout import Layout
from einfuse._runtime.export.processor import support_check
from einfuse._runtime.plan import Plan
from einfuse._target.cpu import Target

_FUNCTIONS = ("open", "close", "run", "input_shape", "output_shape", "message")
_CHECKSUM_WORDS = 1 << 20  # summed at a time


class Status(enum.Enum):
    """What the C functions return, numbered from 0. Programs are compiled against these, so only append.

    Complaints about sizes are numbered from `FIRST_GUARD`.
    """

    OK = "no error"
    BAD_ARGUMENT = "an argument is out of range"
    BAD_PROCESSOR = "this processor lacks instructions that the model was compiled for"
    NO_WEIGHTS = "the weights cannot be opened"
    BAD_WEIGHTS = "the weights are damaged, or belong to another export"
    NO_MEMORY = "there is not enough memory"
    BAD_INDEX = "an index that comes from the data is out of range"


FIRST_GUARD = 64
CODES = {status.name: number for number, status in enumerate(Status)} | {"BAD_SIZES": FIRST_GUARD}


def object_file(name: str, plan: Plan, target: Target, layout: Layout, weights: Array) -> bytes:
    driver = string.Template(resources.files(__package__).joinpath("driver.ll").read_text()).substitute(
        CODES,
        name=name,
        baseline="x86-64" if target.is_x86 else "generic",
        tables="\n".join(_tables(plan, layout)),
        support_check=support_check(target),
        inputs=len(plan.feeds),
        outputs=len(plan.results),
        constants=len(plan.constants),
        temporaries=len(plan.temporaries),
        sizes=len(plan.sizes),
        slots=len(plan.feeds) + len(plan.results) + len(plan.constants) + len(plan.temporaries) + len(plan.sizes),
        steps=len(layout.steps),
        checked_steps=layout.checked_steps,
        guards=len(layout.guards),
        statuses=FIRST_GUARD + 1 + len(layout.guards),
        phases=len(layout.phases),
        chunks_a_thread=len(plan.calls) * sharing.MOST_CHUNKS,
        arena_bytes=layout.arena_bytes,
        scratch_bytes=layout.scratch_bytes,
        cycles=layout.cycles,
        threads=plan.threads,
        most_threads=MOST_THREADS,
        weight_bytes=weights.size,
        checksum=_checksum(weights),
        alignment=ALIGNMENT,
        spare_bytes=SPARE_BYTES,
        huge_page=memory.HUGE_PAGE,
        most_chunks=sharing.MOST_CHUNKS,
        cycles_for_a_thread=sharing.CYCLES_FOR_A_THREAD,
        cycles_for_a_chunk=sharing.CYCLES_FOR_A_CHUNK,
        cycles_to_wake=sharing.CYCLES_TO_WAKE,
    )
    kernels = (zlib.decompress(code.source).decode() for code in plan.codes)
    source = joined([pool.pool_source(target.is_x86) + driver, *kernels], {f"{name}_{x}" for x in _FUNCTIONS})
    return object_code(source, target.triple, target.cpu)


def _checksum(weights: Array) -> int:
    """As `checksum` in `driver.ll`."""
    words, total = weights.view("<u8"), 0
    for start in range(0, len(words), _CHECKSUM_WORDS):
        part = words[start : start + _CHECKSUM_WORDS]
        total += int((part ^ part >> 32) @ (2 * np.arange(start, start + len(part), dtype=np.uint64) + 1))
    return total % 2**64


def _tables(plan: Plan, layout: Layout) -> Iterator[str]:
    calls = [entry for phase in layout.phases for entry in phase]
    yield from (f"declare i32 @{code.symbol}(ptr, ptr, i64, i64, ptr)" for code in plan.codes)
    yield _array("tape", "%Step", [f"{{ i64 {x.operation:d}, i64 {x.a}, i64 {x.b} }}" for x in layout.steps])
    yield _numbers("guards", (place for place, _ in layout.guards))
    yield _numbers("extents", itertools.chain(*layout.shapes))
    yield _numbers("extent.starts", itertools.accumulate(map(len, layout.shapes), initial=0))
    yield _numbers("constants", plan.constants)
    yield _numbers("offsets", layout.offsets)
    yield _numbers("phase.starts", itertools.accumulate(map(len, layout.phases), initial=0))
    yield from (_numbers(f"slots.{k}", call.slots) for k, (call, _, _) in enumerate(calls))
    rows = [
        f"{{ ptr @{plan.codes[call.code].symbol}, ptr @slots.{k}, i64 {tasks}, i64 {cycles} }}"
        for k, (call, tasks, cycles) in enumerate(calls)
    ]
    yield _array("calls", "%Call", rows)
    messages = [status.value for status in Status] + ["unknown status"] * (FIRST_GUARD - len(Status))
    messages += ["the sizes are too large to compute with", *(complaint for _, complaint in layout.guards)]
    texts = {text: f"text.{k}" for k, text in enumerate(dict.fromkeys(messages))}
    yield from (_text(symbol, text) for text, symbol in texts.items())
    yield _array("messages", "ptr", [f"@{texts[text]}" for text in messages])


def _array(symbol: str, element: str, items: Sequence[str]) -> str:
    return f"@{symbol} = private constant [{len(items)} x {element}] [{', '.join(f'{element} {x}' for x in items)}]"


def _numbers(symbol: str, numbers: Iterable[int]) -> str:
    return _array(symbol, "i64", list(map(str, numbers)))


def _text(symbol: str, text: str) -> str:
    """Messages hold names from the model, so they are written as numbers."""
    return _array(symbol, "i8", [*map(str, text.encode(errors="backslashreplace")), "0"])
