"""Puts a package called `onnxruntime`, which is einfuse underneath, ahead of any that is installed."""

import importlib
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

STAND_IN = str(Path(__file__).with_name("stand-in"))


def replace_onnxruntime() -> None:
    """From now on, `import onnxruntime` gives einfuse. ONNX Runtime need not be installed.

    Call it before importing the libraries that are to run on einfuse. A warning names any that came too early.
    """
    sys.path[:] = [STAND_IN, *(entry for entry in sys.path if entry != STAND_IN)]
    real = sys.modules.get("onnxruntime")
    if real is None or str(getattr(real, "__file__", "")).startswith(STAND_IN):
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    importlib.invalidate_caches()
    held = {id(real), id(getattr(real, "InferenceSession", real))}
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)}
    early = {name.partition(".")[0] for name, scope in modules.items() if not held.isdisjoint(map(id, scope.values()))}
    if early:
        warnings.warn(
            f"these have already imported ONNX Runtime, and keep it: {', '.join(sorted(early))}", stacklevel=2
        )


def execute(arguments: Sequence[str]) -> NoReturn:
    """Become `python ARGUMENTS`, with ONNX Runtime replaced there and in any Python that it starts."""
    path = os.pathsep.join(filter(None, [STAND_IN, os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
    if sys.platform == "win32":  # where exec would return to the shell at once
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
