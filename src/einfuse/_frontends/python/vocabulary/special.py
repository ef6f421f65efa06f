"""The functions of `scipy.special` that stand in ordinary NumPy code."""

import numpy as np

from einfuse._frontends.python.dispatch import Value, implements, xp
from einfuse._frontends.python.operands import inexact
from einfuse._frontends.python.vocabulary.reductions import reduce


@implements("scipy.special.logsumexp")
def _log_sum_exp(a: Value, axis: Value = None, *, keepdims: bool = False) -> Value:
    return reduce(np.logaddexp, a, axis, keepdims=keepdims)


@implements("scipy.special.softmax")
def _softmax(x: Value, axis: Value = None) -> Value:
    x = inexact(x)
    powers = xp.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@implements("scipy.special.log_softmax")
def _log_softmax(x: Value, axis: Value = None) -> Value:
    x = inexact(x)
    top = x.max(axis, keepdims=True)
    shifted = x - xp.where(xp.isfinite(top), top, 0)
    return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))
