"""Puts into words what the driver reports as a status. Sizes that overflowed there are exact here."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from einfuse._base.errors import Cancelled, Error, InputError
from einfuse._base.limits import MOST_CYCLES, MOST_TASKS
from einfuse._expr.guard import Guard
from einfuse._expr.index import LARGEST_SIZE, Var
from einfuse._host.ir import HostProgram
from einfuse._runtime.driver import row, view
from einfuse._runtime.native.records import LaunchState, Status, Tensor
from einfuse._runtime.plan import Plan, Port, bad_index
from einfuse._runtime.sizing import bind_sizes


def sizes_in(program: HostProgram, context: Any) -> dict[Var, int]:
    """Those that the run has set so far."""
    values = row(context.sizes, len(program.all_sizes))
    return {size: value for size, value in zip(program.all_sizes, values, strict=True) if value >= 0}


def failure(program: HostProgram, status: int, context: Any, shapes: Sequence[tuple[int, ...]] | None) -> Error:
    """`shapes` are those of the feeds, if there are any."""
    sizes = sizes_in(program, context)
    if status > Status.BAD_SIZES:
        return broken_guard(program.all_guards[status - Status.BAD_SIZES - 1], program.feeds, sizes)
    plan = program.plans[context.plan] if context.plan in range(len(program.plans)) else None
    match status:
        case Status.CANCELLED:
            return Cancelled("the run was cancelled")
        case Status.BAD_INDEX if plan:
            return bad_index(plan.calls[context.culprit])
        case Status.BAD_INPUT_SHAPE if shapes:
            bind_sizes(program.feeds, shapes)
        case Status.BAD_OUTPUT_SHAPE:
            port, shape = program.results[context.culprit], _shape(context, program.main.results[context.culprit])
            return InputError(f"output {port.name!r} is {port.dtype}{shape}, which the array given for it is not")
        case Status.BAD_ARGUMENT:
            port = program.results[context.culprit]
            return InputError(f"output {port.name!r} needs a contiguous array of {port.dtype} that may be written")
        case Status.RAGGED_SLICES:
            found = sorted([_shape(context, context.plan)[1:], _shape(context, context.culprit)])
            return InputError(f"a loop must stack slices of one shape, but has {found}")
        case Status.NO_MEMORY if context.culprit < 0:
            return InputError(f"cannot allocate {-context.culprit:,} bytes")
        case Status.NO_MEMORY if plan and context.culprit < len(plan.results):
            return InputError(f"cannot allocate a result of shape {_extents(plan.results[context.culprit], sizes)}")
        case Status.NO_MEMORY:
            return InputError("cannot allocate the memory that these sizes need")
        case Status.BAD_SIZES if plan:
            return InputError(_excess(plan, sizes, view(LaunchState, context.launches, context.plan).arena_bytes))
    return InputError("these sizes are too large: the most is 2^47 elements")


def broken_guard(guard: Guard, feeds: Sequence[Port], sizes: Mapping[Var, int]) -> InputError:
    given = ", ".join(
        f"{feed.name} is {_extents(feed, sizes)}"
        for feed in feeds
        if feed.name and any(extent.vars & guard.nonneg.vars for extent in feed.shape)
    )
    return InputError(guard.complaint(sizes.__getitem__) + (given and f" ({given})"))


def _extents(port: Port, sizes: Mapping[Var, int]) -> list[int]:
    return [extent.evaluate(sizes.__getitem__) for extent in port.shape]


def _shape(context: Any, register: int) -> list[int]:
    tensor = view(Tensor, context.registers, register)
    return list(row(tensor.shape, tensor.rank))


def _excess(plan: Plan, sizes: Mapping[Var, int], arena_bytes: int) -> str:
    value = sizes.__getitem__
    if (needed := max([arena_bytes, *(x.bytes.evaluate(value) for x in plan.temporaries)])) > LARGEST_SIZE:
        return f"these sizes need {needed:,} bytes of workspace, which no machine has"
    for port in plan.results:
        if math.prod(filter(None, _extents(port, sizes))) > LARGEST_SIZE:
            return f"output {port.name!r} of shape {_extents(port, sizes)} is too large: the most is 2^47 elements"
    for call in plan.calls:
        if (tasks := call.tasks.evaluate(value)) > MOST_TASKS or (
            tasks > 0 and call.cycles.evaluate(value) > MOST_CYCLES
        ):
            return f"these sizes are too large: the kernel for {', '.join(call.origins)} would run for years"
    return "these sizes are too large to compute with"
