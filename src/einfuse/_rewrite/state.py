"""Lets a result that only appends to an input grow in that input's memory: a module's state, or a loop's.

present = concat(past, new)   ->   room[len(past) + i] = new[i], and present is a view of the room

Such a result has gaps between its rows, and comes back as the next past. So the past is read through a room too.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from einfuse._base.errors import InputError, UnsupportedError
from einfuse._expr.index import ONE, ZERO, Index, Size, Var, as_index, is_nonneg
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, NonNeg, Read, Source, When
from einfuse._tensor.control import Branch, Control, Outcome, Rebuilder, Recurrence, Room, sizes_in, sizes_used
from einfuse._tensor.elements import Elements
from einfuse._tensor.ir import (
    Input,
    Program,
    Scatter,
    Stage,
    Tensor,
    ancestors,
    compute,
    indices_of,
    make_axes,
    tensor_of,
)

_Pair = tuple[int, int]  # the places of an input and of an output


class _Growth(NamedTuple):
    """The first `kept` along `axis` are those of `past`."""

    past: Tensor
    axis: int
    kept: Index


def grow_in_place(program: Program, state: Mapping[str, str]) -> Program:
    """`state` has the output for some inputs. The states of loops need no naming."""
    inputs, outputs = [x.name for x in program.inputs], [x.name for x in program.outputs]
    for before, after in state.items():
        if before not in inputs or after not in outputs:
            raise InputError(f"cannot bind {before!r} to {after!r}: the inputs are {inputs} and the outputs {outputs}")
        if _growing_axis(program, (inputs.index(before), outputs.index(after))) is None:
            raise UnsupportedError(f"{after!r} cannot grow in place: it is not {before!r} with something appended")
    pairs = [(inputs.index(before), outputs.index(after)) for before, after in state.items()]
    return _grown(program, pairs, (Size(f"#capacity{number}") for number in itertools.count(1)))


def with_fixed_extents(program: Program) -> Program:
    """Gives its number to an input's extent that guards hold to one, as exporters leave a cache's features open."""
    claims = {guard.nonneg for guard in program.guards}
    fixed = {(x - x.offset).atom: as_index(-x.offset) for x in claims if -x in claims}
    others = [x for x in program.tensors if not isinstance(x, Input)]
    used = (
        sizes_in(n for output in program.outputs for n in output.shape).union(*map(sizes_used, others)) if fixed else ()
    )
    sizes: dict[Var, Index] = {
        x: fixed[x] for x in sizes_in(n for y in program.inputs for n in y.shape) if x in fixed and x not in used
    }
    if not sizes:
        return program
    inputs = {x: Input(x.name, [n.substitute(sizes) for n in x.shape], x.dtype) for x in program.inputs}
    guards = (
        replace(x, nonneg=x.nonneg.substitute(sizes), shown=tuple(n.substitute(sizes) for n in x.shown))
        for x in program.guards
    )
    return replace(
        Rebuilder(dict(inputs.items())).program(program),
        inputs=tuple(inputs.values()),
        guards=tuple(x for x in guards if not is_nonneg(x.nonneg)),
    )


def appending_pairs(program: Program) -> dict[str, str]:
    """Those that `grow_in_place` could take as `state`, and whose result the input can take back."""
    pairs = itertools.product(range(len(program.inputs)), range(len(program.outputs)))
    return {
        program.inputs[x].name: program.outputs[y].name
        for x, y in pairs
        if (axis := _growing_axis(program, (x, y))) is not None and program.inputs[x].shape[axis].value is None
    }


def _growing_axis(program: Program, pair: _Pair) -> int | None:
    """Along which the output appends to the input, on some path."""
    past, present = program.inputs[pair[0]], _original(program.outputs[pair[1]].tensor)
    if not isinstance(present, Outcome):
        return growth.axis if (growth := _growth(past, present)) else None
    axes = (_growing_axis(present.control.bodies[side], inner) for side, inner in _inner_pairs(past, present))
    return next((axis for axis in axes if axis is not None), None)


def _inner_pairs(past: Tensor, present: Outcome) -> Iterator[tuple[int, _Pair]]:
    """Each body that turns the one into the other, with their places there."""
    control, place = present.control, present.place
    operands = list(map(_original, control.operands))
    if isinstance(control, Recurrence) and place < control.states and operands[place] is past:
        yield 0, (1 + place, place)
    if isinstance(control, Branch):
        count = len(control.bodies[0].inputs)
        for side, given in enumerate((operands[:count], operands[count:])):
            yield from ((side, (number, place)) for number, operand in enumerate(given) if operand is past)


def _grown(program: Program, pairs: Sequence[_Pair], capacities: Iterator[Size]) -> Program:
    growths: dict[Tensor, _Growth] = {}
    inner: dict[tuple[Tensor, int], list[_Pair]] = {}
    views: dict[Source, Tensor] = {}
    presents = {place: _original(program.outputs[place].tensor) for _, place in pairs}
    for before, after in pairs:
        past, present = program.inputs[before], presents[after]
        if (axis := _growing_axis(program, (before, after))) is not None:
            views[past] = Room(past, axis, past.shape[axis], past.shape[axis], next(capacities))
        if isinstance(present, Outcome):
            for side, pair in _inner_pairs(past, present):
                inner.setdefault((present.control, side), []).append(pair)
        elif growth := _growth(past, present):
            growths[present] = growth
    if not growths and not any(isinstance(tensor, Control) for tensor in program.tensors):
        return program
    scatters: dict[Tensor, Tensor] = {}

    class Rule(Rebuilder):
        def read(self, source: Source, indices: tuple[Index, ...]) -> Expr:
            return views[source][indices] if source in views else super().read(source, indices)

        def finished(self, old: Tensor, copy: Tensor) -> Tensor:
            if isinstance(copy, Control):
                states = [(1 + place, place) for place in range(copy.states)] if isinstance(copy, Recurrence) else []
                bodies = enumerate(copy.bodies)
                copy.bodies = tuple(_grown(x, states or inner.get((old, k), []), capacities) for k, x in bodies)
                assert isinstance(old, Control)
                copy.operands = tuple(self.new[_original(x)] for x in old.operands)
            if old not in growths:
                return copy
            assert isinstance(copy, Stage)
            past, axis, kept = growths[old]
            axes = make_axes(_with(copy.shape, axis, copy.shape[axis] - kept))
            position = _with(indices_of(axes), axis, kept + axes[axis].index)
            value = Mapper(dict(zip(copy.axes, position, strict=True))).expr(copy.body)
            room = Room(past, axis, kept, copy.shape[axis], next(capacities))
            scatters[old] = Scatter(copy.name, room, axes, position, value)
            return compute(copy.name, copy.shape, scatters[old].__getitem__)

    rule = Rule({})
    grown = rule.program(program)
    outputs = list(grown.outputs)
    for place, present in presents.items():
        if present in scatters or isinstance(present, Outcome):
            outputs[place] = replace(outputs[place], tensor=scatters.get(present) or rule.new[present])
    return replace(grown, outputs=tuple(outputs))


def _with(items: tuple[Index, ...], axis: int, item: Index) -> tuple[Index, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _original(tensor: Tensor) -> Tensor:
    """What a chain of plain copies starts from."""
    while isinstance(tensor, Stage) and tensor.reducer is None and isinstance(read := tensor.body, Read):
        if read.indices != indices_of(tensor.axes) or tensor_of(read).shape != tensor.shape:
            break
        tensor = tensor_of(read)
    return tensor


def _growth(past: Tensor, present: Tensor) -> _Growth | None:
    if not isinstance(present, Stage) or present.reducer or (present.rank, present.dtype) != (past.rank, past.dtype):
        return None
    grown = [axis for axis in range(past.rank) if past.shape[axis] is not present.shape[axis]]
    if len(grown) != 1 or past not in ancestors([present], lambda x: not isinstance(x, Stage) or bool(x.reducer)):
        return None
    (axis,), body = grown, present.body
    candidates = [past.shape[axis]]
    if isinstance(body, When) and isinstance(condition := body.args[0], NonNeg):  # it may keep only a part
        candidates.append(condition.index + present.axes[axis].index + 1)
    for kept in candidates:
        if kept.vars.isdisjoint(present.axes) and not kept.lookups and is_nonneg(past.shape[axis] - kept):
            old = make_axes(_with(past.shape, axis, kept), "old")
            position = tuple(ZERO if x.extent is ONE else x.index for x in old)
            if Elements(lambda stage: stage.reducer is not None).at(present, position) is past[position]:
                return _Growth(past, axis, kept) if is_nonneg(kept) and is_nonneg(present.shape[axis] - kept) else None
    return None
