"""A tensor compiler for Einstein expressions and whole models. What is not exported here is private."""

import importlib
from typing import TYPE_CHECKING

from einfuse import ops
from einfuse._api.compile import compile
from einfuse._api.fallback import FallbackWarning
from einfuse._api.jit import jit
from einfuse._api.load import load
from einfuse._api.module import Kernel, Module
from einfuse._api.session import InferenceSession
from einfuse._api.session_options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from einfuse._base.errors import Error

if TYPE_CHECKING:
    from einfuse._api.schedule import Schedule
    from einfuse._api.tune import tune
else:

    def __getattr__(name: str) -> object:
        """These need the whole compiler, which a compile that is served from the cache never imports."""
        if name not in ("Schedule", "tune"):
            raise AttributeError(f"module 'einfuse' has no attribute {name!r}")
        return getattr(importlib.import_module(f"einfuse._api.{name.lower()}"), name)


__all__ = ["Error", "FallbackWarning", "InferenceSession", "Kernel", "Module", "Schedule"]
__all__ += ["compile", "jit", "load", "ops", "tune"]
# So that `import einfuse as onnxruntime` is enough.
__all__ += ["ExecutionMode", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]
__all__ += ["get_available_providers", "get_device", "set_default_logger_severity"]
