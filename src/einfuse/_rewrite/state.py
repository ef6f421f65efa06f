"""Lets an output that only appends to an input grow in that input's memory.

present = concat(past, new)   ->   reserve[len(past) + i] = new[i], and both are views of the reserve

The two ports stay, with a leading axis of 0, so that they still bind and report the sizes.
"""

from collections.abc import Mapping
from dataclasses import replace

from einfuse._base.errors import InputError, UnsupportedError
from einfuse._expr.guard import Guard
from einfuse._expr.index import ONE, ZERO, Index, Size, is_nonneg
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Read
from einfuse._tensor.control import Control, Key, Rebuilder
from einfuse._tensor.elements import Elements
from einfuse._tensor.ir import (
    Input,
    Program,
    Reserve,
    Scatter,
    Stage,
    Tensor,
    compute,
    indices_of,
    make_axes,
    tensor_of,
)


def grow_in_place(program: Program, state: Mapping[str, str]) -> Program:
    """`state` has the output for each input. Their reserves follow the other inputs, in that order."""
    if program.measures or any(isinstance(tensor, Control | Key) for tensor in program.tensors):
        raise UnsupportedError(
            "a model with control flow, random numbers or sizes from data cannot keep state in place"
        )
    inputs, outputs = {x.name: x for x in program.inputs}, {x.name: x for x in program.outputs}
    growers: dict[Tensor, tuple[Input, Reserve, int]] = {}
    guards, scatters = list(program.guards), dict[Tensor, Scatter]()
    for before, after in state.items():
        if before not in inputs or after not in outputs:
            raise InputError(
                f"cannot bind {before!r} to {after!r}: the inputs are {list(inputs)} and the outputs {list(outputs)}"
            )
        past, present = inputs[before], _original(outputs[after].tensor)
        if present in growers or (axis := _growing_axis(past, present)) is None:
            raise UnsupportedError(f"{after!r} cannot grow in place: it is not {before!r} with something appended")
        capacity = Size(f"capacity of {before}").index
        guards.append(Guard(capacity - present.shape[axis], "the state has no room to grow", ()))
        growers[present] = past, Reserve(before, _with(past.shape, axis, capacity), past.dtype), axis

    class Rule(Rebuilder):
        def finished(self, old: Tensor, copy: Tensor) -> Tensor:
            if old not in growers:
                return copy
            assert isinstance(copy, Stage)
            past, reserve, axis = growers[old]
            axes = make_axes(_with(copy.shape, axis, copy.shape[axis] - past.shape[axis]))
            position = _with(indices_of(axes), axis, past.shape[axis] + axes[axis].index)
            value = Mapper(dict(zip(copy.axes, position, strict=True))).expr(copy.body)
            scatters[old] = Scatter(copy.name, reserve, axes, position, value)
            return compute(copy.name, copy.shape, scatters[old].__getitem__)

    views: dict[Tensor, Tensor] = {x: compute(x.name, x.shape, y.__getitem__) for x, y, _ in growers.values()}
    grown = Rule(views).program(program)
    results = [
        replace(new, shape=(ZERO, *old.shape), tensor=scatters[_original(old.tensor)])
        if old.name in state.values()
        else new
        for old, new in zip(program.outputs, grown.outputs, strict=True)
    ]
    feeds = [Input(x.name, (0, *x.shape), x.dtype) if x in views else x for x in program.inputs]
    return Program((*feeds, *(reserve for _, reserve, _ in growers.values())), tuple(results), tuple(guards))


def _with(items: tuple[Index, ...], axis: int, item: Index) -> tuple[Index, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _original(tensor: Tensor) -> Tensor:
    """What a chain of plain copies starts from."""
    while isinstance(tensor, Stage) and tensor.reducer is None and isinstance(read := tensor.body, Read):
        if read.indices != indices_of(tensor.axes) or tensor_of(read).shape != tensor.shape:
            break
        tensor = tensor_of(read)
    return tensor


def _growing_axis(past: Input, present: Tensor) -> int | None:
    if not isinstance(present, Stage) or present.reducer or (present.rank, present.dtype) != (past.rank, past.dtype):
        return None
    grown = [axis for axis in range(past.rank) if past.shape[axis] is not present.shape[axis]]
    if len(grown) != 1 or not is_nonneg(present.shape[grown[0]] - past.shape[grown[0]]):
        return None
    position = tuple(ZERO if axis.extent is ONE else axis.index for axis in make_axes(past.shape, "old"))
    return (
        grown[0] if Elements(lambda stage: stage.reducer is not None).at(present, position) is past[position] else None
    )
