"""Random tensors."""

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr.index import as_index
from einfuse._frontends.onnx.files import dtype_of
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import random
from einfuse._ops.builder import Builder
from einfuse._tensor.ir import Tensor


def _seed(node: Node) -> int | None:
    return None if node["seed"] is None else int(np.float32(node["seed"]).view(np.uint32))


def _dtype(node: Node) -> DType:
    return dtype_of(node["dtype"]) if node["dtype"] else node.x.dtype


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(g: Builder, node: Node) -> Tensor:
    shape, dtype = node.x.shape if node.inputs else list(map(as_index, node["shape"])), _dtype(node)
    if not dtype.is_float:
        raise ProgramError(f"the result cannot be {dtype}")
    if "Normal" in node.operator:
        return random.normal(g, shape, dtype, node["mean"], node["scale"], _seed(node))
    return random.uniform(g, shape, dtype, node["low"], node["high"], _seed(node))


@converts("Bernoulli")
def _bernoulli(g: Builder, node: Node) -> Tensor:
    return random.bernoulli(g, node.x, _dtype(node), _seed(node))


@converts("Multinomial")
def _multinomial(g: Builder, node: Node) -> Tensor:
    if _dtype(node) not in (DType.INT32, DType.INT64):
        raise ProgramError(f"the result cannot be {_dtype(node)}")
    return random.multinomial(g, node.x, as_index(node["sample_size"]), _dtype(node), _seed(node))
