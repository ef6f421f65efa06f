"""Converts the nodes that the outputs need, inlining functions and the branches that constant conditions choose."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import NeedsValues, ProgramError, UnsupportedError, blaming
from einfuse._frontends.tensorflow import control, converters  # noqa: F401
from einfuse._frontends.tensorflow.files import read_graph
from einfuse._frontends.tensorflow.graphs import Edge, Graph, label, on_demand
from einfuse._frontends.tensorflow.inputs import declare_inputs
from einfuse._frontends.tensorflow.node import CONVERTERS, Node, Value, attribute
from einfuse._ops.builder import Builder
from einfuse._ops.values import DependsOnData, Values
from einfuse._tensor.ir import Constant, Program, Tensor

_DEEPEST_NESTING = 30
_VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
_NOT_RESULTS = {"Assert", "Const", "Exit", "NoOp", "Placeholder", "PlaceholderWithDefault"}
_STRUCTURAL = {"Merge", "Exit", "If", "StatelessIf"}
_CALLS = {"PartitionedCall": ["f"], "While": ["cond", "body"]}  # with the functions that they always need
_CALLS |= {"StatefulPartitionedCall": ["f"], "StatelessWhile": ["cond", "body"]}

_Results = Sequence[Value]
_Steps = Generator[str, _Results, _Results]


def load(path: Path, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Array]) -> Program:
    """The graph as a program. `shapes` pins the extents of inputs; those in `values` are taken as constants."""
    proto = read_graph(path)
    graph = Graph(proto.node)
    inputs = declare_inputs(graph, proto.versions.producer, {**shapes, **{k: v.shape for k, v in values.items()}})
    given = {x.name: [Constant(x.name, np.array(values[x.name])) if x.name in values else x] for x in inputs}
    ends = graph.unread()
    ends = [name for name in ends if graph.nodes[name].op not in _NOT_RESULTS] or ends
    importer, outputs = _Importer(proto.library.function, inputs), dict[str, Tensor]()
    importer.check_support(graph, ends, given)
    scope = _Scope(importer, graph, ChainMap(dict[str, _Results](given)))
    try:
        for name in ends:
            results = enumerate(scope.results(name))
            outputs |= {f"{name}:{port}" if port else name: x for port, x in results if isinstance(x, Tensor)}
    except DependsOnData as error:
        if not error.inputs or not given.keys() >= set(error.inputs):
            raise
        raise NeedsValues(str(error), {*error.inputs, *values}, [(x.name, x.dtype, x.shape) for x in inputs]) from None
    if not outputs:
        raise ProgramError("the graph has no outputs: every node that gives a tensor is read by another")
    return importer.g.program(inputs, outputs)


@contextmanager
def _blaming(node: Any) -> Iterator[None]:
    try:
        with blaming(label(node)):
            yield
    except (TypeError, ValueError, LookupError, AttributeError) as error:  # no schema is at hand to check nodes against
        raise ProgramError(f"{label(node)}: its inputs or attributes are malformed ({error})") from error


class _Importer:
    def __init__(self, functions: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        self.g, self._depth = Builder(), 0
        self.values, self._functions = Values(self.g), {f.signature.name: f for f in functions}
        self.choose = partial(control.choose, self.g, self.values, inputs)
        self.repeat = partial(control.repeat, self.g, self.values)
        self._bodies: dict[str, tuple[Graph, list[str], list[Edge]]] = {}

    def _body(self, name: str) -> tuple[Graph, list[str], list[Edge]]:
        """A function's graph, parameters and results."""
        if name not in self._functions:
            raise ProgramError(f"the graph's library has no function {name!r}")
        if name not in self._bodies:
            function = self._functions[name]
            parameters = [formal.name for formal in function.signature.input_arg]
            graph = Graph(function.node_def, parameters)
            results = [graph.edge(function.ret[formal.name], name) for formal in function.signature.output_arg]
            self._bodies[name] = graph, parameters, results
        return self._bodies[name]

    def check_support(self, graph: Graph, ends: Iterable[str], given: Iterable[str]) -> None:
        """What lies in a branch is refused only when it is converted, since that may never be."""
        missing: dict[str, list[str]] = defaultdict(list)
        pending, seen = [(graph, name) for name in ends], {(graph, name) for name in given}
        while pending:
            graph, name = key = pending.pop()
            if key in seen or name not in graph.nodes:
                continue
            seen.add(key)
            node = graph.nodes[name]
            pending += [(graph, edge.node) for edge in graph.operands(name)]
            if node.op in _CALLS or node.op in self._functions:
                with _blaming(node):
                    for function in [attribute(node, role).name for role in _CALLS.get(node.op, ())] or [node.op]:
                        body, _, results = self._body(function)
                        pending += [(body, edge.node) for edge in results]
            elif node.op not in CONVERTERS and node.op not in _STRUCTURAL and not graph.predicates(Edge(name, 0)):
                missing[node.op].append(name)
        if not _VARIABLES.isdisjoint(missing):
            raise ProgramError("the graph has variables; freeze it first, with convert_variables_to_constants")
        listed = [
            f"{operator} ({f'{len(names)} nodes, among them' if len(names) > 1 else 'node'} '{names[-1]}')"
            for operator, names in sorted(missing.items())
        ]
        if listed:
            raise UnsupportedError(f"unsupported operators: {', '.join(listed)}")

    def convert(self, proto: Any, inputs: _Results) -> _Results:
        node, self.g.origin = Node(proto, inputs, self.values), label(proto)
        if proto.op in CONVERTERS:
            results = CONVERTERS[proto.op](self.g, node)
            return results if isinstance(results, Sequence) else [results]
        if proto.op in ("If", "StatelessIf"):
            sides = [node.get(role).name for role in ("else_branch", "then_branch")]
            return self.choose(node.x, lambda side: self._call(sides[side], inputs[1:]))
        if proto.op not in _CALLS and proto.op not in self._functions:
            raise UnsupportedError("the operator is not supported")
        names = [node.get(role).name for role in _CALLS.get(proto.op, ())] or [proto.op]
        first, *body = (partial(self._call, name) for name in names)
        return self.repeat(inputs, first, body[0]) if body else first(inputs)

    def _call(self, name: str, arguments: _Results) -> _Results:
        if self._depth > _DEEPEST_NESTING:
            raise ProgramError("functions are nested too deeply; does one call itself?")
        graph, parameters, results = self._body(name)
        given: dict[str, _Results] = {formal: [x] for formal, x in zip(parameters, arguments, strict=True)}
        self._depth += 1
        try:
            return _Scope(self, graph, ChainMap(given)).read(results)
        finally:
            self._depth -= 1


class _Scope:
    """The inside of a graph, a function, a branch or a loop. `Enter` and `Switch` only pass values on."""

    def __init__(self, importer: _Importer, graph: Graph, known: ChainMap[str, _Results]) -> None:
        self._importer, self._graph, self._known = importer, graph, known

    def results(self, name: str) -> _Results:
        return on_demand(name, self._steps, self._known)

    def read(self, edges: Sequence[Edge]) -> _Results:
        for edge in edges:
            if edge.port >= len(self.results(edge.node)):
                raise UnsupportedError(f"output {edge.port} of {edge.node!r} cannot be computed")
        return [self._known[edge.node][edge.port] for edge in edges]

    def _inner(self, given: dict[str, _Results]) -> _Scope:
        return _Scope(self._importer, self._graph, self._known.new_child(given))

    def _await(self, edges: Sequence[Edge]) -> _Steps:
        for edge in edges:
            yield edge.node
        return self.read(edges)

    def _steps(self, name: str) -> _Steps:
        proto = self._graph.nodes[name]
        if proto.op in ("Merge", "Exit"):
            return (yield from (self._merge if proto.op == "Merge" else self._exit)(proto))
        inputs = yield from self._await(self._graph.operands(name))
        with _blaming(proto):
            return self._importer.convert(proto, inputs)

    def _merge(self, proto: Any) -> _Steps:
        predicate, sides, outside = self._graph.branch(proto.name)
        condition, *_ = yield from self._await([predicate, *outside])
        with _blaming(proto):
            return self._importer.choose(condition, lambda side: self._inner({}).read([sides[side]]))

    def _exit(self, proto: Any) -> _Steps:
        frame, place = self._graph.frame(proto.name)
        key = f":{frame.name}"  # no node has such a name

        def run(edges: Sequence[Edge], variables: _Results) -> _Results:
            return self._inner({merge: [x] for merge, x in zip(frame.merges, variables, strict=True)}).read(edges)

        yield from self._await(frame.entries)
        if key not in self._known:
            with _blaming(proto):
                initial = self.read(frame.initial)
                self._known[key] = self._importer.repeat(initial, partial(run, [frame.test]), partial(run, frame.next))
        return [self._known[key][place]]
