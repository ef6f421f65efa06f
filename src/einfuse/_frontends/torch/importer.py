"""Converts nodes one by one, and holds each result to the shape and type that PyTorch found for it."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from einfuse._base.errors import UnsupportedError
from einfuse._frontends.torch import converters  # noqa: F401
from einfuse._frontends.torch.call import CONVERTERS, Call, is_view
from einfuse._frontends.torch.memory import check_plain, dtype_of
from einfuse._frontends.torch.scope import Scope
from einfuse._ops.broadcast import cast
from einfuse._ops.views import reshape
from einfuse._tensor.ir import Tensor

_DESCRIBE_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_PRIMITIVES = {torch.ops.prims.convert_element_type.default}  # of those outside ATen
_signature = functools.cache(inspect.signature)


def converter_for(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload) or (target.namespace != "aten" and target not in _PRIMITIVES):
        return None
    return CONVERTERS.get(target.__name__) or CONVERTERS.get(target.overloadpacket.__name__)


class Importer(Scope):
    def convert(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
        else:
            self.values[node] = self._operator(node)
        if is_view(node) and (node.args[0] in self.views or not is_view(node.args[0])):
            self.views.add(node)

    def _operator(self, node: Node) -> Tensor | list[Tensor]:
        convert, examples = converter_for(node.target), tree_leaves(node.meta.get("val"))
        if convert is None or not examples:
            raise UnsupportedError()
        for example in examples:
            check_plain(example)
        self.g.origin = f"{node.target} '{node.name}'"
        call = Call(self, node)
        args, options = self._arguments(node)
        try:
            _signature(convert).bind(call, *args, **options)
        except TypeError:
            raise UnsupportedError() from None
        found = convert(call, *args, **options)
        results = list(map(self._conformed, [found] if isinstance(found, Tensor) else found, examples))
        if isinstance(node.meta["val"], torch.Tensor):
            return results[0]
        if any(map(call.is_read, range(len(results), len(examples)))):
            raise UnsupportedError(f"only {len(results)} of its results can be computed")
        return results

    def _arguments(self, node: Node) -> tuple[list[Any], dict[str, Any]]:
        args, options = [], {}
        for place, formal in enumerate(node.target._schema.arguments):
            given = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
            if isinstance(given, complex):
                raise UnsupportedError("a number is complex")
            if not formal.kwarg_only:
                args.append(torch.fx.map_arg(given, self.value))
            elif formal.name not in _DESCRIBE_THE_RESULT:
                options[formal.name] = torch.fx.map_arg(given, self.value)
        return args, options

    def _conformed(self, tensor: Tensor, example: torch.Tensor) -> Tensor:
        shape = self.shape(example)
        if tensor.rank != len(shape):
            tensor = reshape(self.g, tensor, shape)
        self.g.equate_shapes(tensor.shape, shape, "the result and PyTorch's")
        return cast(self.g, tensor, dtype_of(example.dtype))
