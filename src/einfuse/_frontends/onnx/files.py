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
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_HELD_IN = dict.fromkeys(["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT8E8M0"], DType.UINT8)
_HELD_IN |= {name: DType.INT8 if name[0] == "I" else DType.UINT8 for name in _BITS} | {"STRING": DType.INT64}
_KNOWN: dict[str, int] = dict(onnx.TensorProto.DataType.items())
_NAMES = {code: name.lower() for name, code in _KNOWN.items()}
_RANGES = {"INT4": (-8, 7), "UINT4": (0, 15), "INT2": (-2, 1), "UINT2": (0, 3)}

# The element types that compiled code lacks, and the integers that hold them.
CODED = {code: _HELD_IN[name] for name, code in _KNOWN.items() if name in _HELD_IN}
NARROW_RANGES = {code: _RANGES[name] for name, code in _KNOWN.items() if name in _RANGES}


def read_model(path: Path) -> onnx.ModelProto:
    """The model, with its weights left in their files."""
    try:
        data = _read_skeleton(path)
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, ValueError):
        raise ProgramError(f"{path} is not an ONNX model, or is truncated") from None
    if not model.HasField("graph"):
        raise ProgramError(f"{path} is not an ONNX model, or is truncated: it holds no graph")
    return model


def check_format(start: bytes, source: object) -> None:
    if start.startswith(_LFS_POINTER):
        raise ProgramError(f"{source} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if start[4:8] == b"ORTM":
        raise UnsupportedError(f"{source} is in ONNX Runtime's own .ort format; use the .onnx file that it came from")


def _read_skeleton(path: Path) -> bytes:
    with path.open("rb") as file:
        check_format(start := file.read(wire.LARGE), path)
        if len(start) < wire.LARGE:
            return start
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return wire.without_weights(data, path.name)


def name_of(code: int) -> str:
    return _NAMES.get(code, str(code))


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedError(f"element type {name_of(code)} is not supported{' there' * (code in CODED)}")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    return _CODES[dtype]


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
        dtype, count = CODED.get(tensor.data_type) or dtype_of(tensor.data_type), math.prod(tensor.dims)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if tensor.data_type not in CODED:
                return _external(tensor, dtype, count, model_path).reshape(tuple(tensor.dims))
            size = -(-count * _BITS.get(name_of(tensor.data_type).upper(), 8) // 8)
            packed = _external(tensor, DType.UINT8, size, model_path).tobytes()
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=packed)
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, IndexError, TypeError) as error:
        raise ProgramError(f"the data of a tensor of shape {list(tensor.dims)} is malformed: {error}") from None
    except MemoryError:
        raise InputError(f"there is not enough memory for a tensor of shape {list(tensor.dims)}") from None


def is_beside(model_path: Path, location: Path) -> bool:
    """Download caches are made of links, so links may lead as far from the folder as the model's own does.

    Those of a Hugging Face snapshot may also lead to its repository's blobs, or to those that the whole cache shares.
    """
    if location.is_absolute() or ".." in location.parts or "\0" in str(location):
        return False
    folder = Path(os.path.realpath(model_path.parent))
    roots = [Path(os.path.commonpath([folder, os.path.realpath(model_path)]))]
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and "--" in snapshots.parent.name:
            roots += [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return any(map(Path(os.path.realpath(folder / location)).is_relative_to, roots))


def _external(tensor: onnx.TensorProto, dtype: DType, count: int, model_path: Path | None) -> Array:
    """A length of 0 is one that the writer left unsaid."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = Path(fields.get("location", "")), int(fields.get("offset", 0))
    if model_path is None:
        raise InputError(f"its data is in the file {location}, which is not loaded; pass the model's path instead")
    if not is_beside(model_path, location):
        raise ProgramError(f"its external data {location} lies outside the model's folder")
    path = model_path.parent / location
    if not os.path.isfile(path):
        raise InputError(f"its external data file {path} is missing")
    needed = count * dtype.bytes
    if (int(fields.get("length", 0)) or needed) < needed or path.stat().st_size < offset + needed:
        raise ProgramError(f"its external data in {path} is truncated, or is a Git LFS pointer")
    try:
        # Not mapped: the data may be misaligned, and the file may be rewritten while the program lives.
        return np.fromfile(path, dtype.numpy, count, offset=offset)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
