"""Reads models and their tensors, and says what is wrong with those that cannot be read."""

import math
import mmap
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import InputError, ProgramError, UnsupportedError
from einfuse._frontends.onnx import wire

_LFS_POINTER = b"version https://git-lfs"
NIBBLES: dict[int, str] = {onnx.TensorProto.INT4: "int8", onnx.TensorProto.UINT4: "uint8"}
_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}


def read_model(path: Path) -> onnx.ModelProto:
    """The model, with its weights left in their files."""
    try:
        data = _read_skeleton(path)
        if data.startswith(_LFS_POINTER):
            raise ProgramError(f"{path} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, ValueError):
        raise ProgramError(f"{path} is not an ONNX model, or is truncated") from None
    if not model.HasField("graph"):
        raise ProgramError(f"{path} is not an ONNX model, or is truncated: it holds no graph")
    return model


def _read_skeleton(path: Path) -> bytes:
    with path.open("rb") as file:
        if path.stat().st_size < wire.LARGE:
            return file.read()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return wire.without_weights(data, path.name)


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise UnsupportedError(f"element type {name} is not supported")
    return _DTYPES[code]


def nibbles_of(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    """The elements of a tensor of 4-bit integers, each in a byte."""
    count, pairs = math.prod(tensor.dims), onnx.TensorProto()
    pairs.CopyFrom(tensor)
    pairs.data_type, pairs.dims[:] = onnx.TensorProto.UINT8, [(count + 1) // 2]
    packed = array_of(pairs, model_path)
    raised = np.stack([packed << 4, packed], axis=-1).reshape(-1)[:count].reshape(tuple(tensor.dims))
    return np.asarray(raised.view(NIBBLES[tensor.data_type]) >> 4)


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path | None) -> Array:
    """The tensor's elements. External data lies in the model's folder."""
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = array_of(tensor.values, model_path), array_of(tensor.indices, model_path)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
            return dense
        dtype = dtype_of(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _external(tensor, dtype, model_path)
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, IndexError, TypeError) as error:
        raise ProgramError(f"the data of a tensor of shape {list(tensor.dims)} is malformed: {error}") from None
    except MemoryError:
        raise InputError(f"there is not enough memory for a tensor of shape {list(tensor.dims)}") from None


def is_beside(model_path: Path, location: Path) -> bool:
    """Download caches are made of links, so links may lead as far from the folder as the model's own does."""
    if location.is_absolute() or ".." in location.parts or "\0" in str(location):
        return False
    root = os.path.commonpath([os.path.realpath(model_path.parent), os.path.realpath(model_path)])
    return Path(os.path.realpath(model_path.parent / location)).is_relative_to(root)


def _external(tensor: onnx.TensorProto, dtype: DType, model_path: Path | None) -> Array:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = Path(fields.get("location", "")), int(fields.get("offset", 0))
    if model_path is None:
        raise InputError(f"its data is in the file {location}, which is not loaded; pass the model's path instead")
    if not is_beside(model_path, location):
        raise ProgramError(f"its external data {location} lies outside the model's folder")
    path, shape = model_path.parent / location, tuple(tensor.dims)
    if not os.path.isfile(path):
        raise InputError(f"its external data file {path} is missing")
    needed = math.prod(shape) * dtype.bytes
    if int(fields.get("length", needed)) < needed or path.stat().st_size < offset + needed:
        raise ProgramError(f"its external data in {path} is truncated, or is a Git LFS pointer")
    try:
        # Not mapped: the data may be misaligned, and the file may be rewritten while the program lives.
        return np.fromfile(path, dtype.numpy, math.prod(shape), offset=offset).reshape(shape)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
