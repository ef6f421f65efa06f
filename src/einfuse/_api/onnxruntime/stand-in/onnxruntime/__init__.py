"""einfuse, under the name of ONNX Runtime.

If the real package is installed, its tools in plain Python, such as `quantization`, are still imported from it.
"""

import pkgutil
from pathlib import Path

from onnxruntime.capi import _pybind_state, onnxruntime_inference_collection  # noqa: F401
from onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403

__version__ = get_version_string()  # noqa: F405
__path__ = [*pkgutil.extend_path(__path__, __name__), str(Path(__file__).parents[1] / "fallback")]  # noqa: F405
