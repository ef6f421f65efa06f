"""A graph that is compiled as one program, and how PyTorch's values become its feeds and come from its results."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._expr.index import LARGEST_SIZE, ONE, Index, Size
from einfuse._frontends.torch.importer import Importer
from einfuse._frontends.torch.memory import array_at, as_array, axis_order, dtype_of, span
from einfuse._frontends.torch.scope import scalar_type
from einfuse._frontends.torch.sizes import Sizes, evaluator, expression, integers_in
from einfuse._ops.views import transpose
from einfuse._tensor.ir import Constant, Input, Program, Tensor, flatten


class Piece:
    """`graph` takes the values of `symbols` first. The strides of the arguments in `guarded` are as recorded."""

    def __init__(self, graph: GraphModule, symbols: Sequence[Any], guarded: set[int]) -> None:
        self.graph, self._sizes = graph, Sizes()
        nodes = list(graph.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self._operators, self._outputs = nodes[len(self.inputs) : -1], nodes[-1].args[0]
        self._orders: dict[Node, list[int] | None] = {}  # None for a tensor with gaps or repeats, which is fed flat
        for place, node in enumerate([*self.inputs, *self._outputs]):
            if isinstance(example := node.meta["val"], torch.Tensor):
                order, is_dense = axis_order(example)
                self._orders[node] = order if is_dense or place not in guarded else None
        for node in nodes[:-1]:
            for integer in integers_in(node.meta["val"]):
                self._sizes.convert(integer)
        self._defined = {size: evaluator(expr, symbols) for size, expr in self._sizes.definitions.items()}
        self._symbol_count = len(symbols)
        self._size_feeds = functools.lru_cache(1024)(self._empty_arrays)
        self._feeders = {place: feeder for place, node in enumerate(self.inputs) if (feeder := self._feeder(node))}
        orders = [self._orders[node] or [] for node in self._outputs]
        self._results = [
            (x, _inverse(x), node.meta["val"].dtype) for x, node in zip(orders, self._outputs, strict=True)
        ]

    @functools.cached_property
    def text(self) -> str:
        """All that the program depends on, but for its constants."""
        lines = [
            f"{n.name} = {n.target}{n.args}{n.kwargs} {_described(n.meta.get('val'))}" for n in self.graph.graph.nodes
        ]
        return "\n".join([torch.__version__, *lines, str(self._orders), str(list(self._defined))])

    def program(self, constants: Mapping[int, torch.Tensor]) -> Program:
        """With these arguments as constants. It refers to their memory."""
        importer = Importer(self._sizes)
        inputs = [Input(f"size {size}", [size, 0], scalar_type(False)) for size in self._defined]
        for place in self._feeders:
            node = self.inputs[place]
            if place in constants:
                importer.values[node] = Constant(node.name, as_array(constants[place]))
            else:
                fed, importer.values[node] = self._declare(importer, node)
                inputs.append(fed)
        for node in self._operators:
            importer.convert(node)
        g = importer.g
        outputs = {node.name: transpose(g, importer.values[node], self._orders[node] or []) for node in self._outputs}
        return g.program(inputs, outputs)

    def feeding(self, constants: Sequence[int]) -> Callable[[Sequence[Any]], list[Array]]:
        """A function from all the arguments to the feeds of the program that has these as constants."""
        feeders = [(place, feeder) for place, feeder in self._feeders.items() if place not in constants]
        return lambda args: [*self._size_feeds(*args[: self._symbol_count]), *[f(args[at]) for at, f in feeders]]

    def blank_results(self, shapes: Sequence[Sequence[int]]) -> tuple[list[torch.Tensor], list[Array]]:
        """Tensors in PyTorch's own memory, which alone can be resized, and that memory as the program's results."""
        tensors = [
            torch.empty_permuted([shape[axis] for axis in inverse], order, dtype=dtype, device="cpu")
            for shape, (order, inverse, dtype) in zip(shapes, self._results, strict=True)
        ]
        return tensors, list(map(array_at, tensors, shapes))

    def _empty_arrays(self, *symbols: int) -> list[Array]:
        """A program learns its sizes from the shapes of its feeds."""
        sizes = [evaluate(*symbols) for evaluate in self._defined.values()]
        if max(sizes, default=0) > LARGEST_SIZE:
            raise InputError(f"the integer {max(sizes)} is too large for a size")
        return [np.empty((size, 0), bool) for size in sizes]

    def _feeder(self, node: Node) -> Callable[[Any], Array] | None:
        example = node.meta["val"]
        if isinstance(example, torch.SymFloat | torch.SymBool):
            return functools.partial(np.asarray, dtype=scalar_type(example).numpy)
        if node not in self._orders:
            return None
        if (order := self._orders[node]) is None:
            return lambda tensor: array_at(tensor, [span(tensor) if tensor.numel() else 0])
        return as_array if order == sorted(order) else lambda tensor: as_array(tensor).transpose(order)

    def _declare(self, importer: Importer, node: Node) -> tuple[Input, Tensor]:
        """The feed, and the view of it that the node is."""
        g, example = importer.g, node.meta["val"]
        if node not in self._orders:
            return importer.value(node), importer.value(node)
        shape, dtype, order = importer.shape(example), dtype_of(example.dtype), self._orders[node]

        def declared(axis: int, extent: Index) -> Index:
            return extent if extent.value is not None or isinstance(extent.atom, Size) else Size(f"{node}.{axis}").index

        if order is None:
            strides = [self._sizes.index(stride) for stride in example.stride()]
            reach = flatten([n - 1 for n in shape], strides) + ONE
            fed = Input(node.name, [declared(0, reach)], dtype)
            g.require(fed.size - reach, "a tensor spans {} elements where PyTorch expected {}", fed.size, reach)
            return fed, g.compute("strided", shape, lambda i: fed[flatten(i, strides)])
        fed = Input(node.name, [declared(axis, shape[axis]) for axis in order], dtype)
        for axis, extent in zip(order, fed.shape, strict=True):
            g.require(extent - shape[axis], "an extent is {} where PyTorch expected {}", extent, shape[axis])
        return fed, g.compute("input", shape, lambda i: fed[[i[axis] for axis in order]])


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _described(value: Any) -> list[Any]:
    return [
        (x.dtype, *map(expression, (*x.shape, *x.stride(), x.storage_offset()))) if torch.is_tensor(x) else (type(x), x)
        for x in tree_leaves(value)
    ]
