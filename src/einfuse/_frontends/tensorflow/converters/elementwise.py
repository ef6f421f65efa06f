"""Arithmetic, logic, activations and casts."""

import functools
from collections.abc import Callable, Sequence
from functools import partial

from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.scalar import Expr
from einfuse._frontends.tensorflow.files import dtype_of
from einfuse._frontends.tensorflow.node import Node, Value, converts
from einfuse._ops import arithmetic, scalars
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import Builder
from einfuse._ops.convolution import add_bias
from einfuse._ops.scalars import add, div, mul, sub
from einfuse._ops.values import power
from einfuse._ops.views import unsqueeze
from einfuse._tensor.ir import Tensor

_SAME_NAME = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor Log Log1p Mul Neg Sin Sinh"
_OPERATORS = {name: name.lower() for name in f"{_SAME_NAME} Sqrt Sub Tan Tanh".split()}
_OPERATORS |= {"AddV2": "add", "RealDiv": "div", "Maximum": "max", "Minimum": "min", "Rint": "round"}
_OPERATORS |= {"FloorMod": "mod", "Mod": "rem", "TruncateMod": "rem", "Invert": "not", "LogicalNot": "not"}
_OPERATORS |= {"Equal": "eq", "NotEqual": "ne", "Less": "lt", "LessEqual": "le"}
_OPERATORS |= {f"{kind}{name}": name.lower() for kind in ("Bitwise", "Logical") for name in ("And", "Or", "Xor")}


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return apply("floor", div(a, b)) if a.dtype.is_float else arithmetic.floor_divide(a, b)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, operator) for name, operator in _OPERATORS.items()},
    "AddN": lambda *terms: functools.reduce(add, terms),
    "Atan2": arithmetic.atan2,
    "ClipByValue": lambda x, low, high: apply("max", apply("min", x, high), low),
    "DivNoNan": lambda a, b: select(apply("eq", b, 0), 0, div(a, b)),
    "Elu": partial(scalars.elu, alpha=1),
    "Erfc": lambda x: build.cast(arithmetic.erfc(build.cast(x, x.dtype.accumulator)), x.dtype),
    "FloorDiv": _floor_divide,
    "Greater": lambda a, b: apply("lt", b, a),
    "GreaterEqual": lambda a, b: apply("le", b, a),
    "Inv": scalars.reciprocal,
    "IsFinite": arithmetic.is_finite,
    "IsInf": partial(scalars.is_inf, negative=True, positive=True),
    "IsNan": scalars.is_nan,
    "MulNoNan": lambda a, b: select(apply("eq", b, 0), 0, mul(a, b)),
    "Reciprocal": scalars.reciprocal,
    "Relu": scalars.relu,
    "Relu6": partial(scalars.clip, low=0, high=6),
    "Round": lambda x: apply("round", x) if x.dtype.is_float else x,
    "Rsqrt": arithmetic.rsqrt,
    "SelectV2": select,
    "Selu": partial(scalars.elu, alpha=1.6732632423543772, gamma=1.0507009873554805),
    "Sigmoid": scalars.sigmoid,
    "Sign": scalars.sign,
    "Softplus": scalars.softplus,
    "Softsign": scalars.softsign,
    "Square": lambda x: mul(x, x),
    "SquaredDifference": lambda a, b: mul(sub(a, b), sub(a, b)),
    "TruncateDiv": arithmetic.truncated_divide,
}


@converts(" ".join(FUNCTIONS))
def _function(g: Builder, node: Node) -> Tensor:
    return elementwise(g, node.operator.lower(), FUNCTIONS[node.operator], *node.operands)


@converts("LeakyRelu")
def _leaky_relu(g: Builder, node: Node) -> Tensor:
    return elementwise(g, "leaky_relu", partial(scalars.leaky_relu, alpha=node.get("alpha", 0.2)), node.x)


@converts("Pow")
def _pow(g: Builder, node: Node) -> Tensor:
    return power(g, node.input(0), node.input(1))


@converts("BiasAdd BiasAddV1")
def _bias_add(g: Builder, node: Node) -> Tensor:
    if node.get("data_format", "NHWC") == "NCHW":
        return add_bias(g, node.x, node.input(1))
    g.equate_shapes(node.input(1).shape, node.x.shape[-1:], "the bias and the channels")
    return elementwise(g, "bias", add, *node.operands)


@converts("Select")
def _select(g: Builder, node: Node) -> Tensor:
    """A vector of conditions chooses whole rows."""
    condition, a, b = node.operands
    return elementwise(g, "select", select, unsqueeze(g, condition, range(condition.rank, a.rank)), a, b)


@converts("Cast")
def _cast(g: Builder, node: Node) -> Tensor:
    dtype = dtype_of(node.get("DstT"))
    if node.get("Truncate", False) and node.x.dtype.is_float and dtype.is_float and dtype.bits < node.x.dtype.bits:
        raise UnsupportedError("a cast that truncates instead of rounding is not supported")
    return cast(g, node.x, dtype)


@converts("Identity IdentityN StopGradient PreventGradient Snapshot CheckNumerics EnsureShape GuaranteeConst")
@converts("PlaceholderWithDefault ReadVariableOp LoopCond NextIteration NoOp")
def _identity(g: Builder, node: Node) -> Sequence[Value]:
    return node.inputs


@converts("Enter Switch")
def _pass_on(g: Builder, node: Node) -> Sequence[Value]:
    """`Merge` and `Exit` make the branch or the loop."""
    return [node.inputs[0]] * 2
