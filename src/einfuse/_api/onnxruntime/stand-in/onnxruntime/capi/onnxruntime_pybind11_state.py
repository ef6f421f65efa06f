"""What ONNX Runtime's native module exports, and libraries use."""

import random

from einfuse._api.onnxruntime.binding import IOBinding, OrtValue  # noqa: F401
from einfuse._api.onnxruntime.options import (  # noqa: F401
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    without_effect,
)
from einfuse._api.onnxruntime.session import InferenceSession  # noqa: F401
from einfuse._base import errors
from einfuse._frontends.onnx.interface import ModelMetadata, NodeArg  # noqa: F401

Fail = RuntimeException = EPFail = EngineError = errors.Error
InvalidArgument = NoSuchFile = errors.InputError
InvalidGraph = InvalidProtobuf = errors.ProgramError
NotImplemented = errors.UnsupportedError

disable_telemetry_events = enable_telemetry_events = preload_dlls = without_effect
set_default_logger_severity = set_default_logger_verbosity = without_effect
get_all_providers, set_seed = get_available_providers, random.seed


def get_version_string() -> str:
    """The release whose interface this is."""
    return "1.32.0"


def get_build_info() -> str:
    return "einfuse"
