"""A model that is given as `FILE.py:FUNCTION`."""

import contextlib
import inspect
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from einfuse._api.jit import Jitted, jit
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._frontends.python.tensor import Tensor

FORM = re.compile(r"(.+\.py):(\w+)", re.IGNORECASE)


def traced(model: str, shapes: Mapping[str, tuple[int, ...]], feeds: Mapping[str, Array] | None) -> list[Tensor]:
    """The file is run, as an import would run it. An argument that only has a shape is float32."""
    file, _, name = model.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"cannot read {file}: there is no such file")
    sys.path.insert(0, str(Path(file).absolute().parent))
    with contextlib.redirect_stdout(sys.stderr):  # which keeps a report in JSON whole
        function = runpy.run_path(file, run_name=Path(file).stem).get(name)
        if not callable(function):
            raise InputError(f"{file} has no function {name}")
        parameters = inspect.signature(function).parameters
        given = {x: np.zeros(shape, np.float32) for x, shape in shapes.items()}
        given |= {x: array for x, array in (feeds or {}).items() if x in parameters}
        if pairs := [x for x, array in given.items() if array.dtype.kind == "c"]:
            raise InputError(f"{pairs[0]!r} is complex; a command takes the real and imaginary parts as two arguments")
        try:
            inspect.signature(function).bind(**given)
        except TypeError as error:
            raise InputError(f"{name}: {error}; give each array with --shape or --inputs") from None
        return (function if isinstance(function, Jitted) else jit(function)).trace(**given)
