"""Turns a graph's declared inputs into `Input`s, with the extents that the caller pins."""

import operator
from collections.abc import Mapping, Sequence

import onnx

from einfuse._base.errors import Error, InputError
from einfuse._expr.index import Index, Size, as_index
from einfuse._frontends.onnx.files import dtype_of
from einfuse._frontends.onnx.graphs import check_text
from einfuse._frontends.onnx.ports import input_ports
from einfuse._tensor.ir import Input
from einfuse._tensor.limits import check_limits

_Dimension = int | str


def with_defaults(graph: onnx.GraphProto) -> list[str]:
    """The inputs that an initializer gives a value."""
    stored = {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}
    return [info.name for info in graph.input if info.name in stored]


def declare_inputs(
    graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]], fed: Sequence[str], batch: int | None = None
) -> list[Input]:
    """In the model's order. Those with defaults are constants, not inputs, unless `shapes` or `fed` names them."""
    dims = [dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim]
    check_text([*(info.name for info in (*graph.input, *graph.output)), *dims])
    constants = set(with_defaults(graph)).difference(shapes, fed)
    infos = {port.name: port for info in graph.input if info.name not in constants for port in input_ports(info)}
    for name in shapes:
        if name not in infos:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(map(repr, infos))}")
    declared = {name: _dimensions(info, shapes.get(name)) for name, info in infos.items()}
    pinned = _pinned_sizes(declared, shapes)
    if batch is not None:
        pinned |= {x[0]: batch for x in declared.values() if len(x) > 1 and isinstance(x[0], str)}

    def extent(dimension: _Dimension) -> Index:
        dimension = pinned.get(dimension, dimension)
        return Size(dimension).index if isinstance(dimension, str) else as_index(dimension)

    inputs = []
    for name, info in infos.items():
        try:
            inputs.append(
                Input(
                    name,
                    map(extent, map(int, shapes[name]) if name in shapes else declared[name]),
                    dtype_of(info.type.tensor_type.elem_type),
                )
            )
            check_limits(inputs[-1])
        except Error as error:
            raise type(error)(f"input {name!r}: {error}") from None
    return inputs


def _dimensions(info: onnx.ValueInfoProto, pinned: Sequence[int] | None) -> list[_Dimension]:
    if not info.type.tensor_type.HasField("shape"):
        if pinned is None:
            raise InputError(f"the model does not give the rank of input {info.name!r}; pin its shape")
        return [f"{info.name}.{axis}" for axis in range(len(pinned))]
    dimensions: list[_Dimension] = []
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            dimensions.append(dim.dim_value)
        else:
            # Some exporters write these for every unknown extent, with no claim that they are equal.
            is_anonymous = dim.dim_param in ("", "?", "-1", "None")
            # The sizes that are measured during a run are called #1, #2 and so on.
            dimensions.append(f"{info.name}.{axis}" if is_anonymous else dim.dim_param.replace("#", "##"))
    return dimensions


def _pinned_sizes(
    declared: Mapping[str, Sequence[_Dimension]], shapes: Mapping[str, Sequence[int]]
) -> dict[_Dimension, int]:
    """For the inputs that are not pinned themselves, the first number given to each name."""
    pinned: dict[_Dimension, int] = {}
    for name, given in shapes.items():
        try:
            shape = [operator.index(extent) for extent in given]
        except TypeError:
            raise InputError(f"the shape of input {name!r} must be a sequence of integers, not {given!r}") from None
        pairs = list(zip(declared[name], shape, strict=False))
        if len(shape) != len(declared[name]) or any(n < 0 or (isinstance(d, int) and d != n) for d, n in pairs):
            expected = ", ".join(map(str, declared[name]))
            raise InputError(f"input {name!r} has shape [{expected}], so it cannot be {shape}")
        for dimension, extent in pairs:
            if isinstance(dimension, str):
                pinned.setdefault(dimension, extent)
    return pinned
