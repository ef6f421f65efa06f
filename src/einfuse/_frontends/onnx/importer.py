"""Makes a program of a model: declares its inputs, has its nodes walked, and names its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from einfuse._base.dtypes import Array
from einfuse._base.errors import Error, InputError, NeedsValues, ProgramError, UnsupportedError
from einfuse._frontends.boundary import value_name
from einfuse._frontends.onnx.files import read_model
from einfuse._frontends.onnx.graphs import names_read
from einfuse._frontends.onnx.inputs import declare_inputs
from einfuse._frontends.onnx.names import import_with_hints
from einfuse._frontends.onnx.node import CONVERTERS
from einfuse._frontends.onnx.ports import input_ports, input_value, output_ports
from einfuse._frontends.onnx.walker import NEWEST_OPSET, Scope, Walker, opset_of
from einfuse._ops.builder import Builder
from einfuse._ops.values import DependsOnData
from einfuse._tensor.ir import Constant, Input, Program, Tensor, ancestors

_LONGEST_SETTING = 64


def load(
    source: Path | onnx.ModelProto,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Array] | None = None,
    *,
    widens_halves: bool = True,
    grows_state: bool = True,
    fed: Sequence[str] = (),
    takes_hints: bool = True,
    batch: int | None = None,
) -> Program:
    """The model as a program. `shapes` pins the extents of inputs; those in `values` are taken as constants.

    So are those that have initializers, unless `shapes` or `fed` names them.
    With `widens_halves`, float16 values stay in float32 between operators. With `grows_state`, a cache is extended
    in a form that can grow in place. `names.py` says what hints are.
    `batch` pins the first extent of every input that has several and leaves it open.
    """
    model, path = (source, None) if isinstance(source, onnx.ModelProto) else (read_model(source), source)
    graph, values = model.graph, values or {}
    if not graph.output:
        raise ProgramError("the model has no outputs")
    if not model.opset_import:
        raise ProgramError("the model names no opset; is the file truncated?")
    ports = {info.name: input_ports(info)[0].name for info in graph.input if info.type.HasField("tensor_type")}
    shapes = {ports.get(name, name): shape for name, shape in (shapes or {}).items()}
    shapes |= {name: np.shape(array) for name, array in values.items()}

    def walker(g: Builder) -> Walker:
        return Walker(g, model, path, widens_halves, grows_state)

    def run(g: Builder, inputs: Sequence[Input]) -> Program:
        return _program(walker(g), model, inputs, values)

    named = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim}
    try:
        inputs = declare_inputs(graph, shapes, fed, batch)
    except Error:
        _entered(walker(Builder()), model)  # what is wrong with the nodes comes first
        raise
    return import_with_hints(run, inputs, named, takes_hints)


def _entered(walker: Walker, model: onnx.ModelProto) -> tuple[Scope, list[onnx.NodeProto]]:
    scope = Scope(opset_of(model.opset_import, NEWEST_OPSET))
    scope.values.update(dict.fromkeys(info.name for info in model.graph.input))
    return scope, walker.enter(model.graph, scope)


def _program(walker: Walker, model: onnx.ModelProto, inputs: Sequence[Input], values: Mapping[str, Array]) -> Program:
    graph, (scope, nodes) = model.graph, _entered(walker, model)
    given: dict[str, Tensor] = {tensor.name: tensor for tensor in inputs}
    for tensor in inputs:
        if tensor.name in values:
            array = np.array(values[tensor.name])
            if array.dtype != tensor.dtype.numpy:
                raise InputError(f"input {tensor.name!r} must be {tensor.dtype}, not {array.dtype}")
            given[tensor.name] = Constant(tensor.name, array)
    are_fed = set(map(value_name, given))
    scope.values.update({x.name: input_value(walker.g, x, given) for x in graph.input if x.name in are_fed})
    names = [info.name for info in graph.output]
    try:
        results = walker.run(nodes, names, scope)
    except UnsupportedError as error:
        # Extents from the data stay symbolic, unless that is in the way and they come from short inputs alone.
        sources = {x for x in ancestors(m.tensor for m in walker.g.measures) if isinstance(x, Input)}
        are_short = all(source.size.hi <= _LONGEST_SETTING for source in sources)
        deciding = {*error.inputs} if isinstance(error, DependsOnData) else {x.name for x in sources if are_short}
        if not any(tensor.name in deciding for tensor in inputs):
            raise
        wanted = {*deciding, *values, *_static_values(nodes)}
        declared = [(tensor.name, tensor.dtype, tensor.shape) for tensor in inputs]
        raise NeedsValues(str(error), [tensor.name for tensor in inputs if tensor.name in wanted], declared) from None
    outputs = [output_ports(walker.g, name, result) for name, result in zip(names, results, strict=True)]
    return walker.g.program(inputs, {name: tensor for ports in outputs for name, tensor in ports.items()})


def _static_values(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The values that converters will ask for, and all that those are computed from, so that one retry is enough."""
    wanted: set[str] = set()
    for node in reversed(nodes):
        if node.op_type in ("Shape", "Size"):
            continue
        if not wanted.isdisjoint(node.output):
            wanted.update(names_read(node))
        elif node.op_type in CONVERTERS:
            wanted.update(name for place, name in enumerate(node.input) if place in CONVERTERS[node.op_type].static)
    return wanted
