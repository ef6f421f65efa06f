"""Lists the files that hold a model's external data, to fetch them, and so that the cache can tell when they change."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from einfuse._frontends.onnx.files import array_of, is_beside, read_model


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """In subgraphs, functions and attributes too."""
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        if not isinstance(message, onnx.TensorProto):
            for field, value in message.ListFields():
                if field.message_type is not None:
                    pending += [value] if hasattr(value, "ListFields") else value
        elif message.external_data:
            yield message


def with_weights(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Reads the external data into the model."""
    for tensor in _external_tensors(model):
        tensor.CopyFrom(onnx.numpy_helper.from_array(array_of(tensor, path), tensor.name))
    return model


def external_locations(path: Path) -> list[str]:
    """Any outside the folder is left for the importer to refuse."""
    entries = (entry for tensor in _external_tensors(read_model(path)) for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return sorted(name for name in locations - {path.name} if isinstance(name, str) and is_beside(path, Path(name)))


def external_files(path: Path) -> list[str]:
    return [name for name in external_locations(path) if os.path.isfile(path.parent / name)]
