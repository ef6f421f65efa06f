"""Builds programs in Python, for `einfuse.compile`.

x = ops.input("x", ["n", 64])
lengths = ops.sqrt(ops.einstein("y[N] +=! x[N, K] * x[N, K]", x=x))
module = einfuse.compile(lengths)
"""

from einfuse._frontends.python.functions import einstein, exp, im2col, input, log, maximum, minimum, softmax, sqrt, tanh
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor, constant

__all__ = [
    "Size",
    "Tensor",
    "constant",
    "einstein",
    "exp",
    "im2col",
    "input",
    "log",
    "maximum",
    "minimum",
    "softmax",
    "sqrt",
    "tanh",
]
