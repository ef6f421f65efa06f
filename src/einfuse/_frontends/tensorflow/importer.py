"""Converts what the outputs need. Calls are inlined, constant conditions choose branches, and loops are unrolled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import Error, NeedsValues, ProgramError, UnsupportedError
from einfuse._frontends.tensorflow import converters  # noqa: F401
from einfuse._frontends.tensorflow.files import read_graph
from einfuse._frontends.tensorflow.graphs import Edge, Graph, label, on_demand
from einfuse._frontends.tensorflow.inputs import declare_inputs
from einfuse._frontends.tensorflow.node import CONVERTERS, Node, Value
from einfuse._ops.builder import Builder
from einfuse._ops.values import DependsOnData, Values
from einfuse._tensor.ir import Constant, Program, Tensor

_DEEPEST_NESTING = 50
_MOST_ITERATIONS = 4096
_VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
_NOT_RESULTS = {"Assert", "Const", "Exit", "NoOp", "Placeholder", "PlaceholderWithDefault"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf", "While", "StatelessWhile"}

_Key = tuple[str, tuple[int, ...]]  # a node, and the iteration of each loop around it
_Results = Sequence[Value]
_Steps = Generator[_Key, _Results, _Results]
_LACKING: _Results = []  # stands for the results of an unsupported operator, and of all after it


def load(path: Path, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Array]) -> Program:
    """The graph as a program. `shapes` pins the extents of inputs; those in `values` are taken as constants."""
    proto = read_graph(path)
    graph, importer = Graph(proto.node), _Importer(proto.library.function)
    inputs = declare_inputs(graph, proto.versions.producer, {**shapes, **{k: v.shape for k, v in values.items()}})
    given = {x.name: Constant(x.name, np.array(values[x.name])) if x.name in values else x for x in inputs}
    scope, ends, outputs = _Scope(importer, graph, given), graph.unread(), dict[str, Tensor]()
    try:
        for name in [name for name in ends if graph.nodes[name].op not in _NOT_RESULTS] or ends:
            results = enumerate(scope.results(name))
            outputs |= {f"{name}:{port}" if port else name: x for port, x in results if isinstance(x, Tensor)}
    except DependsOnData as error:
        if not error.inputs or any(x.name in error.inputs and x.rank > 1 for x in inputs):
            raise
        raise NeedsValues(str(error), {*error.inputs, *values}, [(x.name, x.dtype, x.shape) for x in inputs]) from None
    importer.check_support()
    if not outputs:
        raise ProgramError("the graph has no outputs: every node that gives a tensor is read by another")
    return importer.g.program(inputs, outputs)


@contextmanager
def _blaming(node: Any) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"{label(node)}: {error}",)
        raise
    except (TypeError, ValueError, IndexError, AttributeError) as error:  # no schema is at hand to check nodes against
        raise ProgramError(f"{label(node)}: its inputs or attributes are malformed ({error})") from error


def _iterations() -> Iterator[int]:
    yield from range(_MOST_ITERATIONS + 1)
    raise UnsupportedError(f"loops are unrolled, and one takes more than {_MOST_ITERATIONS} iterations")


class _Importer:
    def __init__(self, functions: Sequence[Any]) -> None:
        self.g, self._depth = Builder(), 0
        self.values, self._functions = Values(self.g), {f.signature.name: f for f in functions}
        self._graphs: dict[str, Graph] = {}
        self._missing: dict[str, dict[str, None]] = defaultdict(dict)

    def check_support(self) -> None:
        if not _VARIABLES.isdisjoint(self._missing):
            raise ProgramError("the graph has variables; freeze it first, with convert_variables_to_constants")
        listed = [
            f"{operator} ({f'{len(names)} nodes, first' if len(names) > 1 else 'node'} '{next(iter(names))}')"
            for operator, names in sorted(self._missing.items())
        ]
        if listed:
            raise UnsupportedError(f"unsupported operators: {', '.join(listed)}")

    def is_supported(self, proto: Any) -> bool:
        if proto.op in CONVERTERS or proto.op in _CALLS or proto.op in self._functions:
            return True
        self._missing[proto.op][proto.name] = None
        return False

    def holds(self, predicate: Value) -> bool:
        if not isinstance(predicate, Tensor) or predicate.rank:
            raise UnsupportedError("a condition must be a scalar")
        return bool(self.values.number(self.values.indices(predicate)[0]))

    def convert(self, proto: Any, inputs: _Results) -> _Results:
        node, self.g.origin = Node(proto, inputs, self.values), label(proto)
        if proto.op in CONVERTERS:
            results = CONVERTERS[proto.op](self.g, node)
            return results if isinstance(results, Sequence) else [results]
        if proto.op in ("If", "StatelessIf"):
            return self._call(node.get("then_branch" if self.holds(node.x) else "else_branch").name, inputs[1:])
        if proto.op in ("While", "StatelessWhile"):
            for _ in _iterations():
                if inputs is _LACKING or (test := self._call(node.get("cond").name, inputs)) is _LACKING:
                    return _LACKING
                if not self.holds(test[0]):
                    return inputs
                inputs = self._call(node.get("body").name, inputs)
        return self._call(node.get("f").name if proto.op in _CALLS else proto.op, inputs)

    def _call(self, name: str, arguments: _Results) -> _Results:
        if name not in self._functions:
            raise ProgramError(f"the graph's library has no function {name!r}")
        if self._depth > _DEEPEST_NESTING:
            raise ProgramError("functions are nested too deeply; does one call itself?")
        function = self._functions[name]
        given = dict(zip((formal.name for formal in function.signature.input_arg), arguments, strict=True))
        graph = self._graphs[name] = self._graphs.get(name) or Graph(function.node_def, given)
        self._depth += 1
        edges = [graph.edge(function.ret[formal.name], name) for formal in function.signature.output_arg]
        results = _Scope(self, graph, given).read(edges)
        self._depth -= 1
        return results


class _Scope:
    """One run of a graph or a function."""

    def __init__(self, importer: _Importer, graph: Graph, given: Mapping[str, Value]) -> None:
        self._importer, self._graph = importer, graph
        self._known: dict[_Key, _Results] = {(name, ()): [value] for name, value in given.items()}

    def results(self, name: str) -> _Results:
        return on_demand((name, ()), self._steps, self._known)

    def read(self, edges: Sequence[Edge]) -> _Results:
        return _picked(edges, [self.results(edge.node) for edge in edges])

    def _read(self, edges: Sequence[Edge], loops: tuple[int, ...]) -> _Steps:
        found = []
        for edge in edges:
            found.append((yield edge.node, loops))
        return _picked(edges, found)

    def _steps(self, key: _Key) -> _Steps:
        name, loops = key
        if name not in self._graph.nodes:
            raise ProgramError(f"{name!r} is read inside a loop that it does not enter")
        proto = self._graph.nodes[name]
        if proto.op == "Const" and loops:
            return (yield name, ())
        if proto.op == "Merge":
            return (yield from self._merge(name, loops))
        if proto.op == "Exit":
            return (yield from self._exit(name, loops))
        if proto.op in ("Enter", "Switch"):  # `Merge` and `Exit` ask only for the side that a value takes
            passed = yield from self._read(
                self._graph.operands(name, 1)[:1], loops[:-1] if proto.op == "Enter" else loops
            )
            return passed and [passed[0], passed[0]]
        is_supported = self._importer.is_supported(proto)
        # The operands of an unsupported operator are converted only to find those that are unsupported too.
        edges = [edge for edge in self._graph.operands(name) if is_supported or self._graph.operator(edge) != "Const"]
        inputs = yield from self._read(edges, loops)
        if inputs is _LACKING or not is_supported:
            return _LACKING
        with _blaming(proto):
            return self._importer.convert(proto, inputs)

    def _merge(self, name: str, loops: tuple[int, ...]) -> _Steps:
        graph = self._graph
        edges = graph.operands(name, 1)
        if repeated := [edge for edge in edges if graph.operator(edge) == "NextIteration"]:
            if loops and loops[-1]:
                return (yield from self._read(repeated, (*loops[:-1], loops[-1] - 1)))
            return (yield from self._read([edge for edge in edges if edge not in repeated], loops))
        taken = []
        for edge in edges:
            own = sorted(graph.conditions(edge) - graph.conditions(Edge(name, 0)))
            if (predicates := (yield from self._read([predicate for predicate, _ in own], loops))) is _LACKING:
                return _LACKING
            with _blaming(graph.nodes[name]):
                taken += [edge] * (list(map(self._importer.holds, predicates)) == [side for _, side in own])
        if len(taken) != 1:
            raise ProgramError(f"{label(graph.nodes[name])}: {len(taken)} of its inputs have a value, instead of one")
        return (yield from self._read(taken, loops))

    def _exit(self, name: str, loops: tuple[int, ...]) -> _Steps:
        graph = self._graph
        switch = graph.origin(graph.operands(name, 1)[0])
        value, predicate = graph.operands(switch.node, 2)[:2]
        for count in _iterations():
            if (test := (yield from self._read([predicate], (*loops, count)))) is _LACKING:
                return _LACKING
            with _blaming(graph.nodes[predicate.node]):
                if not self._importer.holds(test[0]):
                    break
        return (yield from self._read([value], (*loops, count)))


def _picked(edges: Sequence[Edge], results: Sequence[_Results]) -> _Results:
    if any(found is _LACKING for found in results):
        return _LACKING
    for edge, found in zip(edges, results, strict=True):
        if edge.port >= len(found):
            raise UnsupportedError(f"output {edge.port} of {edge.node!r} cannot be computed")
    return [found[edge.port] for edge, found in zip(edges, results, strict=True)]
