"""Another name that libraries import from."""

from onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
