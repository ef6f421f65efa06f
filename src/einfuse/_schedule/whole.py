"""A whole program as one kernel, with the stages that its author wrote, for a schedule that is written by hand."""

import re
from dataclasses import dataclass

from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import Index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source
from einfuse._tensor.ir import (
    Constant,
    Input,
    Output,
    Program,
    Reducer,
    Stage,
    Tensor,
    compute,
    flatten,
    indices_of,
    make_axes,
    row_major_strides,
)
from einfuse._tensor.kernel import Kernel, Param, Store, handle


@dataclass(frozen=True)
class Whole:
    """`tensors` are those of `program` that the params stand for. `names` are of all its tensors, in order.

    Stages read params by their shapes, through tensors of the same name, until the nest is realized.
    """

    program: Program
    kernel: Kernel
    tensors: tuple[Tensor, ...]
    names: tuple[str, ...]


def whole_kernel(program: Program) -> Whole:
    if program.measures:
        raise UnsupportedError("a program with sizes that come from its data cannot be scheduled by hand")
    taken: set[str] = set()
    handles: dict[Source, Tensor] = {}
    params: dict[Tensor, Param] = {}
    stages, stores, outputs = dict[Tensor, Stage](), dict[str, Store](), []

    def fresh(name: str) -> str:
        name = re.sub(r"\W|^(?=\d|$)", "_", name, flags=re.ASCII)
        free = next(x for x in (name, *(f"{name}_{n}" for n in range(1, len(taken) + 1))) if x not in taken)
        taken.add(free)
        return free

    def read(source: Source, indices: tuple[Index, ...]) -> Expr:
        return build.cast(Read(handles[source], indices), source.dtype)

    for tensor in program.tensors:
        name = fresh(tensor.name)
        if isinstance(tensor, Input | Constant):
            is_constant = isinstance(tensor, Constant)
            params[tensor] = Param(name, tensor.size, tensor.dtype, owned=is_constant, constant=is_constant)
            handles[tensor] = Tensor(name, tensor.shape, tensor.dtype)
        elif type(tensor) is Stage:
            axes, over = make_axes(tensor.shape), make_axes((axis.extent for axis in tensor.reduce_axes), "k")
            body = Mapper(dict(zip(tensor.all_axes, indices_of(axes + over), strict=True)), read).expr(tensor.body)
            if tensor.dtype.is_half and tensor.reducer in (Reducer.SUM, Reducer.PRODUCT):
                body = build.widened(body)
            stages[tensor] = Stage(name, axes, body, over, tensor.reducer, tensor.origins)
            handles[tensor] = handle(stages[tensor])
        else:
            kind = type(tensor).__name__.lower()
            raise UnsupportedError(f"{tensor.name} is a {kind}; only Einstein expressions can be scheduled by hand")
    for output in program.outputs:
        source, stage = output.tensor, stages.get(output.tensor)
        result = Tensor(source.name, source.shape, source.dtype)
        if stage is None or stage.name in stores or stage.dtype is not source.dtype:
            stage = stages[result] = compute(fresh(output.name), source.shape, lambda at: read(source, at))  # noqa: B023
        params[result] = Param(fresh(f"{stage.name}_out"), stage.size, stage.dtype, owned=False)
        stores[stage.name] = Store(params[result], flatten(indices_of(stage.axes), row_major_strides(stage.shape)))
        outputs.append(Output(output.name, output.shape, result))
    kernel = Kernel(tuple(params.values()), tuple(stages.values()), stores)
    names = tuple(tensor.name for tensor in handles.values())
    return Whole(Program(program.inputs, tuple(outputs), program.guards), kernel, tuple(params), names)
