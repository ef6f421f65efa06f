"""`einfuse.load`."""

import os

from einfuse._api.module import Module
from einfuse._base.errors import UnsupportedError
from einfuse._expr.memo import compiling
from einfuse._runtime.hosted import runnable
from einfuse._runtime.saved.file import read_module
from einfuse._target.cpu import Target
from einfuse._target.host import lacking, usable_cores


def load(path: str | os.PathLike[str]) -> Module:
    """The module that `Module.save` wrote. Nothing is compiled, and the weights are mapped from the file.

    The file holds native code, so trust it as you would a shared library. The module uses the threads that it was
    compiled for, or the cores that this process may use if those are fewer.
    """
    with compiling():  # sizes are interned
        plan, weights = read_module(path, usable_cores())
    assert isinstance(plan.target, Target)
    if missing := lacking(plan.target):
        raise UnsupportedError(
            f"{path} was compiled for a processor with {', '.join(missing)}, which this one lacks; "
            "compile the model here, or for a target that both have"
        )
    executable = runnable(plan, weights)
    return Module(plan.feeds, lambda _: executable, executable)
