"""Builds programs in Python, for `einfuse.compile`. NumPy's functions work on these tensors, and are named here too.

x = ops.input("x", ["n", 64])
lengths = ops.sqrt(ops.einstein("y[N] +=! x[N, K] * x[N, K]", x=x))
module = einfuse.compile(lengths)
"""

from collections.abc import Callable as _Callable

import numpy as _np

from einfuse._frontends.python import dispatch as _dispatch
from einfuse._frontends.python import functions as _functions
from einfuse._frontends.python.functions import constant, einstein, im2col, input, softmax
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor

exp, log, sqrt, tanh, maximum, minimum = map(
    _functions.on_tensors, (_np.exp, _np.log, _np.sqrt, _np.tanh, _np.maximum, _np.minimum)
)

__all__ = ["Size", "Tensor", "constant", "einstein", "im2col", "input", "softmax"]
__all__ += ["exp", "log", "maximum", "minimum", "sqrt", "tanh"]


def __getattr__(name: str) -> _Callable[..., Tensor]:
    function = None if name.startswith("_") else vars(_np).get(name)
    if not callable(function) or not (isinstance(function, _np.ufunc) or function in _dispatch.implementations()):
        raise AttributeError(f"module 'einfuse.ops' has no attribute {name!r}")
    return _functions.on_tensors(function)
