"""Runs an ONNX graph with PyTorch's operators, so that PyTorch can race on the same files, with no network.

It has only the operators of the benchmarks. What depends on shapes alone stays in NumPy, and so out of a trace.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx.reference import ReferenceEvaluator
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

# For each operator, the inputs that it takes as Python numbers.
_PLAIN = {"Reshape": [1], "Expand": [1], "Pad": [1, 2], "Slice": [1, 2, 3, 4], "Split": [1], "Clip": [1, 2]}
_PLAIN |= {name: [1] for name in ("Squeeze", "Unsqueeze", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")}
_RENAMED = {"Equal": "eq", "Greater": "gt", "LessOrEqual": "le", "And": "logical_and", "Not": "logical_not"}
_RENAMED |= {"Max": "maximum", "Identity": "clone"}
_REDUCTIONS = {"Max": "amax", "Min": "amin", "Mean": "mean", "Sum": "sum"}
_SAME = "Abs Add Div Erf Exp IsNaN Log MatMul Mul Neg Pow Relu Sigmoid Sin Sqrt Sub Tanh Where".split()  # noqa: SIM905


def _padded(x: Any, pads: Sequence[int], value: float | None = None, **_: Any) -> Any:
    pairs = zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    return functional.pad(x, [n for pair in reversed(list(pairs)) for n in pair], value=value or 0) if any(pads) else x


def _window(x: Any, fill: float, pads: Sequence[int] = (), strides: Any = 1, **_: Any) -> tuple[Any, Any, Any]:
    """The image, the strides and the padding. PyTorch's own padding is the same on both sides."""
    if pads[: len(pads) // 2] == pads[len(pads) // 2 :]:
        return x, strides, pads[: len(pads) // 2] or 0
    return _padded(x, pads, fill), strides, 0


def _convolution(x: Any, w: Any, b: Any = None, *, dilations: Any = 1, group: int = 1, **window: Any) -> Any:
    x, *placing = _window(x, 0, **window)
    return getattr(functional, f"conv{w.ndim - 2}d")(x, w, b, *placing, dilations, group)


def _pool(pool: Any, x: Any, fill: float, kernel_shape: Sequence[int], **window: Any) -> Any:
    x, *placing = _window(x, fill, **window)
    return pool(x, kernel_shape, *placing)


def _average(x: Any, count_include_pad: int = 0, **window: Any) -> Any:
    mean = _pool(functional.avg_pool2d, x, 0, **window)
    return mean if count_include_pad else mean / _pool(functional.avg_pool2d, torch.ones_like(x[:1, :1]), 0, **window)


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    for start, end, axis, step in zip(starts, ends, axes or range(x.ndim), steps or [1] * x.ndim, strict=False):
        places = range(x.shape[axis])[start:end:step]
        x = torch.ops.aten.slice(x, axis, min(places, default=0), max(places, default=-1) + 1, abs(step))
        x = x.flip(axis) if step < 0 else x
    return x


def _reduction(function: Any) -> Callable[..., Any]:
    return lambda x, axes=None, keepdims=1, **_: function(x, axes or list(range(x.ndim)), bool(keepdims))


def _gemm(a: Any, b: Any, c: Any = None, transA: int = 0, transB: int = 0, **_: Any) -> Any:
    return functional.linear(a.T if transA else a, b if transB else b.T, c)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, _RENAMED.get(name, name.lower())) for name in (*_SAME, *_RENAMED)},
    **{f"Reduce{name}": _reduction(getattr(torch, own)) for name, own in _REDUCTIONS.items()},
    "AveragePool": _average,
    "Cast": lambda x, to, **_: x.to(getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(to).name)),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _convolution,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)),
    "Gather": lambda x, index, axis=0: x[(*[slice(None)] * (axis % x.ndim), index.reshape(-1))].reshape(
        (*x.shape[:axis], *index.shape, *x.shape[axis % x.ndim + 1 :])
    ),
    "GatherND": lambda x, index, **_: x[index.unbind(-1)],
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "LayerNormalization": lambda x, w, b=None, epsilon=1e-5, **_: functional.layer_norm(x, w.shape, w, b, epsilon),
    "MaxPool": lambda x, **window: _pool(functional.max_pool2d, x, -math.inf, **window),
    "Pad": _padded,
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[axis] for axis, n in enumerate(shape)]),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": lambda x, split=None, axis=0, num_outputs=0: x.split(split, axis) if split else x.chunk(num_outputs, axis),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Sum": lambda *terms: functools.reduce(torch.add, terms),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": lambda x, axes: x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), tuple(axes)).shape),
}  # fmt: skip


def traced(model: onnx.ModelProto, feeds: dict[str, Any]) -> Any:
    """A graph module for these tensors, which takes them in this order and returns a list."""
    model, device = onnx.inliner.inline_local_functions(model), next(iter(feeds.values())).device
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    known = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | {"": None}
    weights: dict[str, Any] = {}

    def run(*tensors: Any) -> list[Any]:
        values: dict[str, Any] = known | dict(zip(feeds, tensors, strict=True))

        def operand(name: str, is_plain: bool) -> Any:
            if not isinstance(value := values[name], np.ndarray | np.generic):
                return value
            if not is_plain and name not in weights:
                weights[name] = torch.tensor(np.array(value), device=device)
            return value.tolist() if is_plain else weights[name]

        for node in model.graph.node:
            given = {name: values[name] for name in node.input}
            if node.op_type == "Shape":
                given = {name: np.broadcast_to(0, value.shape) for name, value in given.items()}
            if any(isinstance(value, torch.Tensor) for value in given.values()):
                operands = [operand(name, at in _PLAIN.get(node.op_type, ())) for at, name in enumerate(node.input)]
                attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
                results = _OPERATORS[node.op_type](*operands, **attributes)
            else:
                ins, outs = ([onnx.ValueInfoProto(name=x) for x in names] for names in (given, node.output))
                results = ReferenceEvaluator(onnx.helper.make_graph([node], "", ins, outs), opsets).run(None, given)
            values.update(zip(node.output, results if isinstance(results, list | tuple) else [results], strict=True))
        return [operand(output.name, False).contiguous() for output in model.graph.output]

    run(*feeds.values())  # makes the weights, which the trace would otherwise copy in every run
    return make_fx(run, pre_dispatch=True)(*feeds.values())
