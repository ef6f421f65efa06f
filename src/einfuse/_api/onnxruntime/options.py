"""What programs written for ONNX Runtime set up before they open a session. Most of it means nothing to a compiler."""

import ctypes
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class SessionOptions:
    """Any attribute may be set. Of those here, only the first two have an effect."""

    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self._sizes[name] = value

    def add_initializer(self, name: str, value: Any) -> None:
        """It takes the place of the model's own."""
        self._initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._initializers.update(zip(names, map(np.asarray, values), strict=True))

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """Has no effect: the dimension stays symbolic."""

    def register_custom_ops_library(self, path: str) -> None:
        """Has no effect: a model that uses its operators is refused, with their names."""


class RunOptions:
    """Any attribute may be set. Only `terminate` has an effect: it ends the runs that were given these options."""

    log_severity_level, log_verbosity_level, logid, only_execute_path_to_fetches = -1, 0, "", False

    def __init__(self) -> None:
        self._cancel, self._entries = ctypes.c_int64(), dict[str, str]()

    @property
    def terminate(self) -> bool:
        return bool(self._cancel.value)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._cancel.value = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def without_effect(*arguments: object, **options: object) -> None:
    """einfuse keeps no log, sends no telemetry and has no libraries to preload."""
