"""Branches and loops. A body is a Python function that builds tensors, and may use any that already exist."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from einfuse._base.dtypes import DType
from einfuse._base.errors import Error, ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import ONE, Index, Size, as_index, minimum
from einfuse._ops.assembly import concat
from einfuse._ops.builder import Builder
from einfuse._ops.generators import full
from einfuse._ops.views import unsqueeze
from einfuse._tensor.control import Branch, Control, Outcome, Rebuilder, Recurrence, sizes_used
from einfuse._tensor.ir import Input, Measure, Output, Program, Tensor, ancestors, compute

Extents = list[Index | None]  # None for one that only the run can tell
Side = Callable[[], Sequence[Tensor]]
Step = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
_MOST_UNROLLED = 2  # trips, which then need no host


class RanksDiffer(UnsupportedError):
    """The rank of a result would depend on which way a branch goes."""

    def __init__(self, message: str, condition: Index) -> None:
        super().__init__(message)
        self.condition = condition


def _closed(
    g: Builder, mark: Tensor, parameters: Sequence[Input], results: Sequence[Tensor]
) -> tuple[Program, list[Tensor]]:
    """The body that has been built since `mark` was, and the older tensors that it takes after its parameters.

    Constants stay inside, where they can be packed.
    """
    draft = g.draft(parameters, {f"result{place}": tensor for place, tensor in enumerate(results)})

    def is_outer(tensor: Tensor) -> bool:
        return tensor.serial < mark.serial

    def varies(tensor: Tensor) -> bool:
        return g.depends_on_data(tensor) or any(map(sizes_used, ancestors([tensor])))

    used = ancestors([*(measure.tensor for measure in draft.measures), *results], is_outer)
    captured = {x: Input(x.name, g.resolve(x.shape), x.dtype) for x in used if is_outer(x) and varies(x)}
    body = Rebuilder(captured).program(replace(draft, inputs=(*parameters, *captured.values())))
    return g.equalities.apply(body), list(captured)


def _outer_extents(body: Program, place: int) -> Extents:
    inner = {measure.size for measure in body.measures}
    return [extent if inner.isdisjoint(extent.vars) else None for extent in body.outputs[place].shape]


def _named(g: Builder, extents: Extents, make: Callable[[list[Index]], Tensor]) -> Tensor:
    """A tensor from the host, with a new size for each unknown extent."""
    sizes: dict[int, Size] = {axis: g.new_size() for axis, extent in enumerate(extents) if extent is None}
    tensor = make([extent or sizes[axis].index for axis, extent in enumerate(extents)])
    g.measures += [Measure(size, tensor, axis) for axis, size in sizes.items()]
    return tensor


def _outcomes(g: Builder, control: Control, shapes: Sequence[Extents]) -> list[Tensor]:
    def outcome(place: int) -> Tensor:
        dtype = control.bodies[0].outputs[place].tensor.dtype
        return _named(g, shapes[place], lambda shape: Outcome(control, place, shape, dtype))

    return list(map(outcome, range(len(shapes))))


def _common(a: Sequence[Index | None], b: Sequence[Index | None]) -> Extents:
    return [m if m is n else None for m, n in zip(a, b, strict=True)]


def branch(g: Builder, condition: Index, then: Side, otherwise: Side, pads: bool = False) -> list[Tensor]:
    """The results of `then`, or of `otherwise` if `condition` is 0. Only that one runs, or has its guards checked.

    With `pads`, results may differ in rank: they get leading axes of 1, and their true ranks go into `g.ranks`.
    """
    bodies, operands, ranks = [], [], []
    for side in (then, otherwise):
        with g.nested():
            mark, results = Input("mark", [], DType.BOOL), side()
            body, captured = _closed(g, mark, [], results)
        ranks.append([g.ranks.get(x, as_index(x.rank)) for x in results])
        bodies.append(body)
        operands += captured
    types = [[str(output.tensor.dtype) for output in body.outputs] for body in bodies]
    if types[0] != types[1]:
        raise ProgramError(f"one branch gives {', '.join(types[0])}, but the other {', '.join(types[1])}")
    inner = {measure.size for body in bodies for measure in body.measures}
    for place, (a, b) in enumerate(zip(*ranks, strict=True)):
        if (a is not b and not pads) or not inner.isdisjoint(a.vars | b.vars):
            raise RanksDiffer(f"result {place} has {a} axes in one branch and {b} in the other", condition)
    most = [max(len(a.shape), len(b.shape)) for a, b in zip(*(body.outputs for body in bodies), strict=True)]
    bodies = [replace(body, outputs=tuple(map(_padded, body.outputs, most))) for body in bodies]
    shapes = [_common(*(_outer_extents(body, place) for body in bodies)) for place in range(len(most))]
    outcomes = _outcomes(g, Branch("branch", condition, operands, bodies), shapes)
    for outcome, a, b in zip(outcomes, *ranks, strict=True):
        if (rank := b + (a - b) * minimum(condition, 1)).value is None:
            g.ranks[outcome] = rank
    return outcomes


def _padded(output: Output, rank: int) -> Output:
    if not (extra := rank - len(output.shape)):
        return output
    tensor = compute(output.name, (*[ONE] * extra, *output.shape), lambda i: output.tensor[i[extra:]])
    return Output(output.name, tensor.shape, tensor)


def either(
    g: Builder,
    condition: Index,
    side: Callable[[int], Sequence[Tensor]],
    excused: tuple[type[Error], ...] = (ProgramError,),
    pads: bool = False,
) -> Sequence[Tensor]:
    """`branch` over `side(1)` and `side(0)`. One that is meant for other shapes is an error only if it is taken."""
    if (known := g.decided.get(condition, condition.value)) is not None:
        return side(known)
    failures: dict[int, Error] = {}

    def attempt(number: int) -> Sequence[Tensor]:
        g.decided[condition] = number
        try:
            return side(number)
        except excused as error:
            if not isinstance(error, RanksDiffer):
                failures[number] = error
            raise

    try:
        return branch(g, condition, lambda: attempt(1), lambda: attempt(0), pads)
    except excused:
        if not failures:
            raise
    failed, error = failures.popitem()
    g.require(-condition if failed else condition - 1, str(error))
    g.decided[condition] = 1 - failed
    return side(1 - failed)


def loop(g: Builder, trips: Index, initial: Sequence[Tensor], step: Step, is_conditional: bool = False) -> list[Tensor]:
    """`step(trip number, states)` gives the next states, and then slices. Returns the last states and the stacks.

    If `is_conditional`, the first state is a bool that ends the loop when it is false. A state may change its extents,
    and one that is only appended to grows in place.
    """
    if trips.value in range(1, _MOST_UNROLLED + 1) and not is_conditional:
        return _unrolled(g, trips.hi, initial, step)
    shapes: list[Extents] = [list(g.resolve(state.shape)) for state in initial]

    def parameter(place: int) -> Input:
        state = _named(g, shapes[place], lambda shape: Input(f"state{place}", shape, initial[place].dtype))
        assert isinstance(state, Input)
        return state

    while True:
        with g.nested():
            trip, states = Input("trip", [], DType.INT64), list(map(parameter, range(len(initial))))
            body, captured = _closed(g, trip, [trip, *states], step(trip, states))
            _check_states(states, [output.tensor for output in body.outputs])
            # The body's guards may have shown an extent to equal the state's own.
            kept = [_common(g.resolve(x.shape), y.shape) for x, y in zip(states, body.outputs, strict=False)]
        settled = [[m and n for m, n in zip(*pair, strict=True)] for pair in zip(kept, shapes, strict=True)]
        if settled == shapes:
            break
        shapes = settled
    count = None if is_conditional else trips
    shapes += [[count, *_outer_extents(body, place)] for place in range(len(initial), len(body.outputs))]
    return _outcomes(g, Recurrence("loop", trips, [*initial, *captured], body, len(initial), is_conditional), shapes)


def _unrolled(g: Builder, trips: int, states: Sequence[Tensor], step: Step) -> list[Tensor]:
    rows = []
    for trip in range(trips):
        results = step(full(g, [], build.index_value(trip)), states)
        _check_states(states, results)
        states = results[: len(states)]
        rows.append([unsqueeze(g, x, [0]) for x in results[len(states) :]])
    return [*states, *(concat(g, pieces, 0) for pieces in zip(*rows, strict=True))]


def _check_states(before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    if len(after) < len(before):
        raise ProgramError(f"the body takes {len(before)} states, but has only {len(after)} results")
    for old, new in zip(before, after, strict=False):
        if old.dtype is not new.dtype:
            raise ProgramError(f"a state is {old.dtype} at first, but {new.dtype} after a trip")
        if old.rank != new.rank:
            raise UnsupportedError(f"a state has {old.rank} axes at first, but {new.rank} after a trip")
