"""Judges a compiled function by the function itself, run in NumPy."""

import numpy as np

import einfuse
from einfuse._frontends.python.jit.trees import flatten

TOLERANCES = {"e": 4e-3, "f": 2e-5, "F": 2e-5, "d": 1e-12, "D": 1e-12}


def assert_same(got, want, looser=1):
    mine, theirs = [], []
    assert flatten(got, mine) == flatten(want, theirs)
    for a, b in zip(mine, theirs, strict=True):
        assert type(a) is type(b)
        if tolerance := looser * TOLERANCES.get(np.asarray(b).dtype.char, 0):
            scale = np.abs(np.where(np.isfinite(b), b, 0)).max(initial=0)
            np.testing.assert_allclose(a, b, tolerance, tolerance * float(scale), strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def check(function, *calls, looser=1):
    """Each of `calls` is a tuple of arguments. Returns the compiled function."""
    compiled = einfuse.jit(function)
    for arguments in calls:
        with np.errstate(all="ignore"):
            assert_same(compiled(*arguments), function(*arguments), looser)
    return compiled
