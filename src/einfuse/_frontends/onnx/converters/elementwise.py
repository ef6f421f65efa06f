"""Arithmetic, logic, activations and casts."""

import functools
from collections.abc import Callable

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import scalars
from einfuse._ops.broadcast import apply, elementwise, elementwise_onto
from einfuse._ops.builder import Builder
from einfuse._ops.generators import full
from einfuse._ops.values import power
from einfuse._tensor.ir import Tensor

_SAME_NAME = "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Exp Expm1 Floor Log Log1p Max Min Mul Neg"
_SAME_NAME += " Not Or Round Sin Sinh Sqrt Sub Tan Tanh Xor"
_OPERATORS = {name: name.lower() for name in _SAME_NAME.split()} | {
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}

# Each with the attributes that it takes after its operands.
_FUNCTIONS: dict[str, tuple[Callable[..., Expr], list[str]]] = {
    "Celu": (scalars.celu, ["alpha"]),
    "Elu": (scalars.elu, ["alpha"]),
    "Erf": (functools.partial(scalars.through_float, "erf"), []),
    "HardSigmoid": (scalars.hard_sigmoid, ["alpha", "beta"]),
    "HardSwish": (scalars.hard_swish, []),
    "IsInf": (scalars.is_inf, ["detect_negative", "detect_positive"]),
    "IsNaN": (scalars.is_nan, []),
    "LeakyRelu": (scalars.leaky_relu, ["alpha"]),
    "Mish": (scalars.mish, []),
    "Reciprocal": (scalars.reciprocal, []),
    "Relu": (scalars.relu, []),
    "Selu": (scalars.elu, ["alpha", "gamma"]),
    "Shrink": (scalars.shrink, ["lambd", "bias"]),
    "Sigmoid": (scalars.sigmoid, []),
    "Sign": (scalars.sign, []),
    "Softplus": (scalars.softplus, []),
    "Softsign": (scalars.softsign, []),
    "Swish": (scalars.swish, ["alpha"]),
    "ThresholdedRelu": (scalars.thresholded_relu, ["alpha"]),
    "Where": (build.select, []),
}


@converts(*(_OPERATORS.keys() - {"Max", "Min"}))
def _operator(g: Builder, node: Node) -> Tensor:
    return apply(g, _OPERATORS[node.operator], *node.operands)


@converts(*_FUNCTIONS)
def _function(g: Builder, node: Node) -> Tensor:
    function, names = _FUNCTIONS[node.operator]
    parameters = [node[name] for name in names]
    return elementwise(g, node.operator.lower(), lambda *values: function(*values, *parameters), *node.operands)


@converts("Greater", "GreaterOrEqual")
def _greater(g: Builder, node: Node) -> Tensor:
    return apply(g, "lt" if node.operator == "Greater" else "le", node.input(1), node.x)


@converts("Max", "Min", "Sum", "Mean")
def _variadic(g: Builder, node: Node) -> Tensor:
    operator = _OPERATORS.get(node.operator, "add")

    def combined(*values: Expr) -> Expr:
        if operator == "add":
            values = tuple(build.cast(value, value.dtype.accumulator) for value in values)
        result = functools.reduce(functools.partial(build.apply, operator), values)
        return build.cast(scalars.div(result, len(values)) if node.operator == "Mean" else result, node.x.dtype)

    return elementwise(g, node.operator.lower(), combined, *node.operands)


@converts("Mod")
def _mod(g: Builder, node: Node) -> Tensor:
    return apply(g, node.choice("fmod", {0: "mod", 1: "rem"}), *node.operands)


@converts("BitShift")
def _bit_shift(g: Builder, node: Node) -> Tensor:
    return apply(g, node.choice("direction", {"LEFT": "shl", "RIGHT": "shr"}), *node.operands)


@converts("Pow")
def _pow(g: Builder, node: Node) -> Tensor:
    return power(g, node.input(0), node.input(1))


@converts("Gelu")
def _gelu(g: Builder, node: Node) -> Tensor:
    return elementwise(g, "gelu", node.choice("approximate", {"none": scalars.gelu, "tanh": scalars.gelu_tanh}), node.x)


@converts("PRelu")
def _prelu(g: Builder, node: Node) -> Tensor:
    return elementwise_onto(g, "prelu", scalars.leaky_relu, *node.operands)


@converts("Clip")
def _clip(g: Builder, node: Node) -> Tensor:
    def clipped(value: Expr) -> Expr:
        for place, name, operator in ((1, "min", "max"), (2, "max", "min")):
            bound = node[name] if node.optional(place) is None else node.scalar(place)
            if bound is not None:
                value = build.apply(operator, value, bound)
        return value

    return elementwise(g, "clip", clipped, node.x)


@converts("Identity")
def _identity(g: Builder, node: Node) -> Tensor:
    return node.x


@converts("Dropout", static=(1, 2))
def _dropout(g: Builder, node: Node) -> list[Tensor]:
    is_training = node.optional(2) is not None and node.array(2).any()
    if is_training and (node.optional(1) is None or node.array(1).any()):
        raise UnsupportedError("dropping elements at random, as in training, is not supported")
    return [node.x, full(g, node.x.shape, build.const(1, DType.BOOL if node.version >= 10 else node.x.dtype))]
