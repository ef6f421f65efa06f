"""Models that the benchmarks make for themselves."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks.engines import Array


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def save(path: Path, text: str, weights: Mapping[str, Array]) -> Path:
    """`text` is a graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    return path
