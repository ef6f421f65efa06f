"""Keeps float16 values in float32 between operators, as ONNX Runtime does on a CPU, so that they cannot overflow.

An operator is converted in float32, and its result is a cast of that to float16. The next operator looks through the
cast, which is therefore computed only for an output, a branch or a loop.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np
import onnx

from einfuse._base.dtypes import DType
from einfuse._frontends.onnx.node import MOVES, Node
from einfuse._ops.broadcast import cast
from einfuse._ops.builder import Builder
from einfuse._tensor.ir import Constant, Tensor

Results = Sequence[Tensor | None]
# What these give depends on the type that they are given.
_TYPED = {"BitCast", "Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Scan"}
_TYPED |= {"Optional", "OptionalGetElement", "SequenceConstruct", "SequenceInsert", "SplitToSequence"}
_TYPED |= {"QuantizeLinear", "DequantizeLinear", "DequantizePacked", "GatherBlockQuantized"}
_KEEP_CACHES = {"Attention", "GroupQueryAttention", "MultiHeadAttention", "TensorScatter"}
_LARGEST_SETTING = 1 << 12


class Halves:
    def __init__(self, g: Builder, outputs: Container[str]) -> None:
        self._g, self._outputs = g, outputs
        self._unrounded: dict[Tensor, Tensor] = {}

    def convert(self, proto: onnx.NodeProto, node: Node, convert: Callable[[Node], Results]) -> Results:
        operands = node.inputs[:1] if node.operator == "CastLike" else node.inputs
        halves = {place: x for place, x in enumerate(operands) if x and x.dtype is DType.FLOAT16}
        if not halves or self._stays_narrow(proto, list(halves.values())):
            return convert(node)
        inputs = [self._wide(halves[place]) if place in halves else x for place, x in enumerate(node.inputs)]
        widened, declared = {node.signature.formal(place)[1] for place in halves}, node.signature.outputs
        return [
            self._narrow(y) if y and (not declared or declared[min(place, len(declared) - 1)] in widened) else y
            for place, y in enumerate(convert(replace(node, inputs=inputs)))
        ]

    def _stays_narrow(self, proto: onnx.NodeProto, halves: Sequence[Tensor]) -> bool:
        """Tables and caches are only moved. Widening them would double their memory."""
        is_output = any(name in self._outputs for name in proto.output)
        if proto.op_type in MOVES:
            return is_output or self._unrounded.keys().isdisjoint(halves)
        return proto.op_type in _TYPED or (proto.op_type in _KEEP_CACHES and is_output)

    def _wide(self, x: Tensor) -> Tensor:
        if isinstance(x, Constant) and x.array.size <= _LARGEST_SETTING:
            return Constant(x.name, x.array.astype(np.float32))
        return self._unrounded.get(x) or cast(self._g, x, DType.FLOAT32)

    def _narrow(self, y: Tensor) -> Tensor:
        if y.dtype is not DType.FLOAT32:
            return y
        self._unrounded[narrow := cast(self._g, y, DType.FLOAT16)] = y
        return narrow
