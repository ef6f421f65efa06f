"""What the nodes of a graph stand for, as far as it has been converted."""

from typing import Any

import torch
from torch.fx import Node

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._frontends.torch.memory import check_plain, dtype_of
from einfuse._frontends.torch.sizes import Sizes
from einfuse._ops.builder import Builder
from einfuse._tensor.ir import Input, Shape, Tensor


def scalar_type(value: Any) -> DType:
    return DType.FLOAT64 if isinstance(value, torch.SymFloat) else DType.BOOL


class Scope:
    """`views` are those that were converted all the way from their bases. `reshaped` leads from a reshape back."""

    def __init__(self, sizes: Sizes) -> None:
        self.g, self.sizes = Builder(), sizes
        self.values: dict[Node, Any] = {}
        self.views: set[Node] = set()
        self.reshaped: dict[Tensor, Tensor] = {}

    def shape(self, tensor: torch.Tensor) -> Shape:
        return self.g.resolve(map(self.sizes.index, tensor.shape))

    def value(self, node: Node) -> Any:
        """For a node that has not been converted, a stand-in."""
        if node not in self.values:
            example = node.meta.get("val")
            if isinstance(example, torch.Tensor):
                check_plain(example)
                self.values[node] = Input(node.name, self.shape(example), dtype_of(example.dtype))
            elif isinstance(example, torch.SymFloat | torch.SymBool):
                self.values[node] = Input(node.name, [], scalar_type(example))
            elif isinstance(example, torch.SymInt):
                self.values[node] = self.sizes.index(example)
            elif isinstance(example, int | float):
                self.values[node] = example
            else:
                raise UnsupportedError(f"an argument is a {type(example).__name__}")
        return self.values[node]
