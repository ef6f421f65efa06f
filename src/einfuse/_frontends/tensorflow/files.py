"""Reads graphs and their tensors, and says what is wrong with those that cannot be read."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from tensorboard.compat.proto import graph_pb2, types_pb2

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import InputError, ProgramError, UnsupportedError

_RENAMED = {"half": "float16", "float": "float32", "double": "float64"}
_FIELDS = {"bool": "bool", "float32": "float", "float64": "double", "float16": "half", "bfloat16": "half"}
_FIELDS |= {name: name for name in ("int64", "uint32", "uint64")}
_NOT_GRAPHS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the graph; fetch it with `git lfs pull`",
    b"\x08\x01\x12": "is a SavedModel; freeze it first, with convert_variables_to_constants_v2",
    b"\x08": "is not a frozen TensorFlow graph; if it is an ONNX model, its name must end in .onnx",
}


def read_graph(path: Path) -> Any:
    try:
        data = path.read_bytes()
        if complaint := next((text for start, text in _NOT_GRAPHS.items() if data.startswith(start)), None):
            raise ProgramError(f"{path} {complaint}")
        if (graph := graph_pb2.GraphDef.FromString(data)).node:
            return graph
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        pass
    raise ProgramError(f"{path} is not a frozen TensorFlow graph in binary form, or is truncated")


def dtype_of(code: int) -> DType:
    name = types_pb2.DataType.Name(code)[3:].lower() if code in types_pb2.DataType.values() else str(code)
    try:
        return DType(_RENAMED.get(name, name))
    except ValueError:
        raise UnsupportedError(f"element type {name} is not supported") from None


def array_of(tensor: Any) -> Array:
    """A list of values that is too short has its last one repeated."""
    dtype, shape = dtype_of(tensor.dtype), [dimension.size for dimension in tensor.tensor_shape.dim]
    field = _FIELDS.get(dtype.value, "int")
    try:
        if content := tensor.tensor_content:
            return np.frombuffer(content, dtype.numpy).reshape(shape)
        listed = list(getattr(tensor, f"{field}_val")) or [0]
        values = np.array(listed, np.uint16).view(dtype.numpy) if field == "half" else np.array(listed, dtype.numpy)
        if len(values) == 1:
            return np.broadcast_to(values[0], shape)
        return np.pad(values, (0, math.prod(shape) - len(values)), "edge").reshape(shape)
    except (ValueError, OverflowError, MemoryError) as error:
        raise ProgramError(f"the data of a tensor of shape {shape} is malformed: {error}") from None
