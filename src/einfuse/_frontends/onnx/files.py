"""Reads models and their tensors, and says what is wrong with those that cannot be read."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import InputError, ProgramError, UnsupportedError

_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}


def read_model(path: Path) -> onnx.ModelProto:
    """The model, without its external data."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(_LFS_POINTER):
        raise ProgramError(f"{path} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ProgramError(f"{path} is not an ONNX model, or is truncated") from None
    if not model.HasField("graph"):
        raise ProgramError(f"{path} is not an ONNX model, or is truncated: it holds no graph")
    return model


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise UnsupportedError(f"element type {name} is not supported")
    return _DTYPES[code]


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Path | None) -> Array:
    """The tensor's elements. External data, which lies in `folder`, is mapped instead of read."""
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = array_of(tensor.values, folder), array_of(tensor.indices, folder)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
            return dense
        dtype = dtype_of(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _external(tensor, dtype, folder)
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, IndexError) as error:
        raise ProgramError(f"the data of a tensor of shape {list(tensor.dims)} is malformed: {error}") from None


def _external(tensor: onnx.TensorProto, dtype: DType, folder: Path | None) -> Array:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = Path(fields.get("location", "")), int(fields.get("offset", 0))
    if folder is None:
        raise InputError(f"its data is in the file {location}, which is not loaded; pass the model's path instead")
    # Links are followed, since download caches are made of them.
    if location.is_absolute() or ".." in location.parts:
        raise ProgramError(f"its external data {location} lies outside the model's folder")
    path, shape = folder / location, tuple(tensor.dims)
    if not path.is_file():
        raise InputError(f"its external data file {path} is missing")
    needed = math.prod(shape) * dtype.bytes
    if int(fields.get("length", needed)) < needed or path.stat().st_size < offset + needed:
        raise ProgramError(f"its external data in {path} is truncated, or is a Git LFS pointer")
    if not needed:
        return np.zeros(shape, dtype.numpy)
    try:
        return np.asarray(np.memmap(path, np.uint8, "r", offset, (needed,))).view(dtype.numpy).reshape(shape)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
