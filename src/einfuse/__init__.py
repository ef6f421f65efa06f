"""A tensor compiler for Einstein expressions and whole models. What is not exported here is private."""

import importlib
from typing import TYPE_CHECKING

from einfuse import ops
from einfuse._api.compile import compile
from einfuse._api.fallback import FallbackWarning
from einfuse._api.jit import jit
from einfuse._api.load import load
from einfuse._api.module import Kernel, Module
from einfuse._api.onnxruntime.binding import IOBinding, OrtValue
from einfuse._api.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
)
from einfuse._api.onnxruntime.options import without_effect as disable_telemetry_events
from einfuse._api.onnxruntime.options import without_effect as set_default_logger_severity
from einfuse._api.onnxruntime.replacement import replace_onnxruntime
from einfuse._api.onnxruntime.session import InferenceSession
from einfuse._base.errors import Error

if TYPE_CHECKING:
    from einfuse._api.generation.text import generate
    from einfuse._api.schedule import Schedule
    from einfuse._api.tune import tune
else:

    def __getattr__(name: str) -> object:
        """These need the whole compiler or an extra, which a compile that is served from the cache never imports."""
        modules = {"Schedule": "schedule", "generate": "generation.text", "tune": "tune"}
        if name not in modules:
            raise AttributeError(f"module 'einfuse' has no attribute {name!r}")
        return getattr(importlib.import_module(f"einfuse._api.{modules[name]}"), name)


__version__ = "0.1.0"
__all__ = ["Error", "FallbackWarning", "InferenceSession", "Kernel", "Module", "Schedule"]
__all__ += ["compile", "generate", "jit", "load", "ops", "replace_onnxruntime", "tune"]
# So that `import einfuse as onnxruntime` is enough.
__all__ += ["ExecutionMode", "GraphOptimizationLevel", "IOBinding", "OrtValue", "RunOptions", "SessionOptions"]
__all__ += [
    "ExecutionOrder",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
