"""Replaces each run of supported operators by one call.

What is left is for PyTorch: unsupported operators, arithmetic on sizes, and views of the calls' results, which so
share memory just as they would in eager mode. A view is repeated in every piece that reads it.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from einfuse._base.errors import Error, UnsupportedError
from einfuse._frontends.torch.call import base_of, is_view
from einfuse._frontends.torch.importer import Importer, converter_for
from einfuse._frontends.torch.memory import axis_order
from einfuse._frontends.torch.piece import Piece
from einfuse._frontends.torch.sizes import Sizes, evaluator, expression, integers_in

aten = torch.ops.aten
_GEOMETRY = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)

Wrap = Callable[[Piece, list[int]], Callable[..., Any]]  # given also which arguments are weights


def partition(module: GraphModule, weights: set[Node], wrap: Wrap) -> tuple[GraphModule, list[str]]:
    """The new graph, and the operators that it leaves to PyTorch, each with the reason if there is one."""
    sources = _detach_sizes(module.graph)
    supported, refusals = _try_converting(module.graph, sources)
    splitter = _Splitter(module, supported, sources, weights, wrap)
    for node in module.graph.nodes:
        splitter.place(node)
    result = GraphModule(module, splitter.graph)
    return result, refusals


def _symbols(nodes: Iterable[Node]) -> list[Any]:
    found = {symbol for node in nodes for expr in integers_in(node.meta.get("val")) for symbol in expr.free_symbols}
    return sorted(found, key=str)


def _detach_sizes(graph: Graph) -> dict[Any, Node]:
    """Compute sizes from symbols instead of from tensors, which may never be stored. Returns each symbol's node."""
    sources: dict[Any, Node] = {}
    last_input = max(graph.find_nodes(op="placeholder"), default=None)
    for node in list(graph.nodes):
        example = node.meta.get("val")
        if node.target is aten._assert_tensor_metadata.default:  # which tracing has checked
            graph.erase_node(node)
        elif node.target in _GEOMETRY and sources.keys() >= set(symbols := _symbols([node])):
            node.target, node.args = evaluator(expression(example), symbols), tuple(map(sources.get, symbols))
        elif isinstance(example, torch.SymInt | torch.SymFloat) and expression(example).is_Symbol:
            sources.setdefault(expression(example), node)
        elif isinstance(example, torch.Tensor) and node.op != "placeholder":
            _read_symbols(graph, node, node, sources)
        if node is last_input:
            for argument in graph.find_nodes(op="placeholder"):
                if isinstance(argument.meta.get("val"), torch.Tensor):
                    _read_symbols(graph, argument, node, sources)
    graph.eliminate_dead_code(lambda node: node.is_impure() or node in sources.values())
    return sources


def _read_symbols(graph: Graph, node: Node, after: Node, sources: dict[Any, Node]) -> None:
    """Add nodes for the symbols that first appear in this tensor."""
    tensor = node.meta["val"]
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    for read, numbers in ((aten.sym_size.int, tensor.shape), (aten.sym_stride.int, strides)):
        for axis, number in enumerate(numbers):
            if isinstance(number, torch.SymInt) and (symbol := expression(number)).is_Symbol and symbol not in sources:
                with graph.inserting_after(after):
                    sources[symbol] = graph.call_function(read, (node, axis))
                sources[symbol].meta["val"] = number


def _try_converting(graph: Graph, sources: dict[Any, Node]) -> tuple[set[Node], list[str]]:
    importer, supported, refusals = Importer(Sizes()), set(), list[str]()
    exposed = {base_of(node.args[0]) for node in graph.nodes if "as_strided" in str(node.target)}
    for node in graph.nodes:
        tensors = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
        is_part = node.target is operator.getitem
        if node.op != "call_function" or (node.args[0] not in supported if is_part else not tensors):
            continue
        try:
            if not is_part:
                symbols = _symbols([node, *node.all_input_nodes]) if converter_for(node.target) else []
                if any(symbol not in sources or sources[symbol] > node for symbol in symbols):
                    raise UnsupportedError("a size depends on data")
                if node in exposed and not all(map(_fills_memory, tensors)):
                    raise UnsupportedError("its result has gaps that as_strided may read")
            importer.convert(node)
            supported.add(node)
        except Error as error:
            name = node.args[0] if "auto_functionalized" in str(node.target) else node.target
            refusals.append(f"{name} ({error})" if str(error) else str(name))
    return supported, list(dict.fromkeys(refusals))


def _fills_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and axis_order(tensor)[1] and expression(tensor.storage_offset()) == 0


class _Splitter:
    """A run ends only when something that stays in PyTorch needs one of its results."""

    def __init__(
        self, module: GraphModule, supported: set[Node], sources: dict[Any, Node], weights: set[Node], wrap: Wrap
    ) -> None:
        self.graph = Graph()
        self._module, self._supported, self._sources, self._weights, self._wrap = (
            module,
            supported,
            sources,
            weights,
            wrap,
        )
        self._views = set(filter(is_view, supported))
        self._run: dict[Node, None] = {}
        self._placed: dict[Node, Node] = {}

    def place(self, node: Node) -> None:
        if node in self._supported:
            if node not in self._views and (node.target is not operator.getitem):
                # With its parts, so that the run cannot end between them.
                self._run.update(dict.fromkeys([node, *(x for x in node.users if x.target is operator.getitem)]))
        else:
            self._outer(node)

    def _outer(self, node: Node) -> Node:
        if node in self._run:
            self._end_run()
        elif node not in self._placed:
            for operand in node.all_input_nodes:
                self._outer(operand)
            self._placed[node] = self.graph.node_copy(node, self._placed.__getitem__)
        return self._placed[node]

    def _is_read_outside(self, node: Node) -> bool:
        return any(self._is_read_outside(x) if x in self._views else x not in self._run for x in node.users)

    def _end_run(self) -> None:
        members: dict[Node, None] = {}
        operands: dict[Node, None] = {}

        def include(node: Node) -> None:
            for operand in node.all_input_nodes:
                if operand in self._views and operand not in members:
                    include(operand)
                elif operand not in members:
                    operands[operand] = None
            members[node] = None

        for node in self._run:
            include(node)
        results = list(filter(self._is_read_outside, self._run))
        symbols = _symbols([*operands, *members])
        arguments = [*map(self._sources.__getitem__, symbols), *operands]
        inner, copies = Graph(), {}
        for place, node in enumerate(arguments):
            copies[node] = inner.placeholder(f"argument{place}")
            copies[node].meta["val"] = node.meta["val"]
        for node in members:
            copies[node] = inner.node_copy(node, copies.__getitem__)
        inner.output([copies[node] for node in results])
        guarded = {place for place, node in enumerate(arguments) if node.op == "placeholder"}
        piece = Piece(GraphModule(self._module, inner), symbols, guarded)
        weights = [place for place, node in enumerate(arguments) if node in self._weights]
        call = self.graph.call_function(self._wrap(piece, weights), tuple(map(self._placed.__getitem__, arguments)))
        for place, node in enumerate(results):
            self._placed[node] = self.graph.call_function(operator.getitem, (call, place))
        self._run = {}
