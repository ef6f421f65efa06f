"""Walks a model node by node, inlining functions."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from einfuse._base.errors import ProgramError, UnsupportedError, blaming
from einfuse._expr.index import Index
from einfuse._frontends.onnx import converters  # noqa: F401
from einfuse._frontends.onnx.carrying import through_branch, through_codes, through_loop
from einfuse._frontends.onnx.definitions import DEFINED_BY_FUNCTION, definition
from einfuse._frontends.onnx.expansion import DEEPEST_NESTING, check_expansion
from einfuse._frontends.onnx.extensions import MICROSOFT
from einfuse._frontends.onnx.files import NIBBLES, array_of, nibbles_of
from einfuse._frontends.onnx.graphs import check_text, domain_of, label, needed_nodes, operator_of
from einfuse._frontends.onnx.halves import Halves
from einfuse._frontends.onnx.kinds import Coded, Container, constant
from einfuse._frontends.onnx.node import CONVERTERS, ML, Node, signature_of
from einfuse._ops.builder import Builder
from einfuse._ops.control import RanksDiffer, either
from einfuse._ops.quantization import from_nibbles
from einfuse._ops.values import Values
from einfuse._tensor.ir import Tensor

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_MOST_FORKS = 64

# Stored tensors are decoded when first read; None is an optional argument that a caller left out.
_Value = Tensor | onnx.TensorProto | onnx.SparseTensorProto | None
_Attributes = Mapping[str, onnx.AttributeProto]


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return next((entry.version for entry in imports if not domain_of(entry.domain)), default)


@dataclass(frozen=True)
class Scope:
    """The inside of a graph or a function. `origin`, if set, is the operator that all of it stands for."""

    opset: int
    values: ChainMap[str, _Value] = field(default_factory=ChainMap)
    attributes: _Attributes = field(default_factory=dict)
    origin: str = ""
    depth: int = 0


class Walker:
    def __init__(
        self, g: Builder, model: onnx.ModelProto, path: Path | None, widens_halves: bool, grows_state: bool
    ) -> None:
        self.g, self._forks = g, 0
        self._grows_state = grows_state
        self._halves = Halves(self.g, {info.name for info in model.graph.output}) if widens_halves else None
        self._values, self._path = Values(self.g), path
        self._ml_opset = next((entry.version for entry in model.opset_import if entry.domain == ML), 1)
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}

    def enter(self, graph: onnx.GraphProto, scope: Scope) -> list[onnx.NodeProto]:
        """Put the graph's initializers in scope, and return the nodes to run, all of which are supported."""
        scope.values.update({tensor.name: tensor for tensor in graph.initializer})
        scope.values.update({tensor.values.name: tensor for tensor in graph.sparse_initializer})
        nodes = needed_nodes(graph.node, [info.name for info in graph.output], scope.values)
        self._check_support(nodes, scope.opset)
        if self._functions and not scope.depth:
            check_expansion(nodes, self._function)
        return nodes

    def _function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((domain_of(node.domain), node.op_type, node.overload))

    def _check_support(self, nodes: Sequence[onnx.NodeProto], opset: int) -> None:
        missing: Counter[str] = Counter()
        first: dict[str, str] = {}
        seen: set[int] = set()
        pending = [(nodes, opset)]
        while pending:
            nodes, opset = pending.pop()
            for node in nodes:
                check_text([node.op_type, node.domain, *(attribute.name for attribute in node.attribute)])
                function = self._function(node)
                if function is None:
                    if lack := _lack(node, self._ml_opset if node.domain == ML else opset):
                        missing[lack] += 1
                        first.setdefault(lack, label(node).removeprefix(f"{node.op_type} "))
                elif id(function) not in seen:
                    seen.add(id(function))
                    pending.append((function.node, opset_of(function.opset_import, opset)))
        if missing:
            listed = [
                f"{lack} ({f'{count} nodes, first' if count > 1 else 'node'} {first[lack]})"
                for lack, count in sorted(missing.items())
            ]
            raise UnsupportedError(f"unsupported operators: {', '.join(listed)}")

    def run(self, nodes: Sequence[onnx.NodeProto], results: Sequence[str], scope: Scope) -> list[Tensor]:
        if scope.depth > DEEPEST_NESTING:
            raise ProgramError("functions or branches are nested too deeply; does a function call itself?")
        for place, node in enumerate(nodes):
            sizes = len(self.g.equalities.ages)
            try:
                with nullcontext() if scope.depth else blaming(label(node)):
                    self._run_node(node, scope)
            except RanksDiffer as error:
                own, ages = {measure.size for measure in self.g.measures}, self.g.equalities.ages
                if any(ages.get(size, 0) > sizes and size not in own for size in error.condition.vars):
                    raise UnsupportedError(*error.args) from None  # it is known only inside a body
                return self._fork(error.condition, nodes[place:], results, scope)
        tensors = [self._tensor(name, scope) for name in results]
        if None in tensors:
            raise ProgramError(f"output {results[tensors.index(None)]!r} has no value")
        return [tensor for tensor in tensors if tensor is not None]

    def _fork(
        self, condition: Index, nodes: Sequence[onnx.NodeProto], results: Sequence[str], scope: Scope
    ) -> list[Tensor]:
        """The sides of a branch differ in rank, so all that follows it is built for each side that it suits."""
        self._forks += 1
        if self._forks > _MOST_FORKS or condition in self.g.decided:
            raise UnsupportedError(f"more than {_MOST_FORKS} branches have sides of different ranks; pin the shapes")

        def follow(_: int) -> list[Tensor]:
            found = self.run(nodes, results, replace(scope, values=scope.values.new_child()))
            if self.g.measures is not outer and any(isinstance(x, Coded | Container) for x in found):
                raise UnsupportedError(
                    "only plain tensors may follow a branch whose sides differ in rank; pin the shapes"
                )
            return found

        outer = self.g.measures
        return list(either(self.g, condition, follow, (ProgramError, UnsupportedError), pads=not scope.depth))

    def _tensor(self, name: str, scope: Scope) -> Tensor | None:
        value = scope.values[name] if name else None
        if value is None or isinstance(value, Tensor):
            return value
        with blaming(f"initializer {name!r}"):
            tensor = scope.values[name] = constant(name, array_of(value, self._path))
        return tensor

    def _nibbles(self, node: onnx.NodeProto, name: str, scope: Scope) -> Tensor | None:
        """An initializer of 4-bit integers, as bytes that are made from pairs along the node's axis."""
        stored = scope.values[name] if name else None
        if not isinstance(stored, onnx.TensorProto) or stored.data_type not in NIBBLES:
            return None
        axis = next((attribute.i for attribute in node.attribute if attribute.name in ("axis", "quantize_axis")), 1)
        with blaming(f"initializer {name!r}"):
            return Coded(from_nibbles(self.g, name, nibbles_of(stored, self._path), axis), stored.data_type)

    def _run_node(self, node: onnx.NodeProto, scope: Scope) -> None:
        nibbles = node.op_type in ("DequantizeLinear", "GatherBlockQuantized")
        inputs = [(nibbles and self._nibbles(node, name, scope)) or self._tensor(name, scope) for name in node.input]
        attributes = {
            attribute.name: scope.attributes[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
            for attribute in node.attribute
            if not attribute.ref_attr_name or attribute.ref_attr_name in scope.attributes
        }
        function = self._function(node)
        if function is not None:
            outputs = self._call(function, node, inputs, attributes, scope)
        else:
            outputs = self._operator(node, inputs, attributes, scope)
        if any(node.output[len(outputs) :]):
            raise UnsupportedError(f"only {len(outputs)} of its {len(node.output)} outputs can be computed")
        scope.values.update(zip(node.output, outputs, strict=False))

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Tensor | None],
        attributes: _Attributes,
        caller: Scope,
    ) -> Sequence[Tensor | None]:
        if len(inputs) > len(function.input):
            raise ProgramError(f"function {function.name} cannot take {len(inputs)} inputs")
        arguments: dict[str, _Value] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {**{default.name: default for default in function.attribute_proto}, **attributes}
        opset = opset_of(function.opset_import, caller.opset)
        scope = Scope(opset, ChainMap(arguments), attributes, caller.origin, caller.depth + 1)
        wanted = [formal for formal, actual in zip(function.output, node.output, strict=False) if actual]
        nodes = needed_nodes(function.node, wanted, arguments)
        self._check_support(nodes, opset)
        results = dict(zip(wanted, self.run(nodes, wanted, scope), strict=True))
        return [results.get(formal) for formal in function.output]

    def _operator(
        self, proto: onnx.NodeProto, inputs: Sequence[Tensor | None], attributes: _Attributes, scope: Scope
    ) -> Sequence[Tensor | None]:
        operator, inputs = operator_of(proto), list(inputs)
        while (
            inputs and inputs[-1] is None and domain_of(proto.domain)
        ):  # exporters list optional inputs of any version
            inputs.pop()
        signature = signature_of(operator, self._ml_opset if proto.domain == ML else scope.opset)
        assert signature is not None
        signature.check(inputs, attributes)
        self.g.origin = scope.origin or label(proto)

        def run_graph(name: str, arguments: Sequence[Tensor]) -> list[Tensor]:
            return self._subgraph(attributes[name].g, arguments, scope)

        wanted = list(map(bool, proto.output))
        node = Node(
            proto.op_type,
            signature,
            inputs,
            wanted,
            attributes,
            self._values,
            self._path,
            run_graph,
            self._grows_state,
        )
        if operator not in CONVERTERS:
            body = definition(signature, proto, inputs, attributes)
            caller = replace(scope, origin=self.g.origin)
            return self._call(body, proto, inputs, {**signature.defaults, **attributes}, caller)

        def convert(node: Node) -> Sequence[Tensor | None]:
            outputs = CONVERTERS[operator].convert(self.g, node)
            return [outputs] if isinstance(outputs, Tensor) else outputs

        if operator in ("If", "Loop"):
            return (through_branch if operator == "If" else through_loop)(self.g, node, convert)
        if not CONVERTERS[operator].reads_codes and any(isinstance(x, Coded) for x in inputs):
            return through_codes(node, convert)
        return self._halves.convert(proto, node, convert) if self._halves else convert(node)

    def _subgraph(self, graph: onnx.GraphProto, arguments: Sequence[Tensor], outer: Scope) -> list[Tensor]:
        if len(arguments) != len(graph.input):
            raise ProgramError(f"its graph has {len(graph.input)} inputs, but is given {len(arguments)}")
        given: dict[str, _Value] = {info.name: tensor for info, tensor in zip(graph.input, arguments, strict=True)}
        scope, origin = replace(outer, values=outer.values.new_child(), depth=outer.depth + 1), self.g.origin
        scope.values.update(given)
        nodes = self.enter(graph, scope)
        scope.values.update(given)  # they win over initializers of their names
        try:
            return self.run(nodes, [info.name for info in graph.output], scope)
        finally:
            self.g.origin = origin


def _lack(node: onnx.NodeProto, opset: int) -> str | None:
    """How to name the operator, if it is not supported."""
    name = operator_of(node)
    if domain_of(node.domain):
        if node.domain == f"{MICROSOFT}.nchwc":
            return f"{name}, whose weights were reordered for one processor; save with ORT_ENABLE_EXTENDED"
        return None if name in CONVERTERS and signature_of(name, opset) else name
    signature = signature_of(name, opset)
    if signature is None:
        return f"{name} in opset {opset}"
    oldest = signature_of(name, OLDEST_OPSET)
    if signature.version > NEWEST_OPSET or (oldest is not None and signature.version < oldest.version):
        return f"{name} in opset {opset}"
    return None if name in CONVERTERS or name in DEFINED_BY_FUNCTION else name
