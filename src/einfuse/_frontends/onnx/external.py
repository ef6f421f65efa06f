"""Lists the files that hold a model's external data, to fetch them, and so that the cache can tell when they change."""

import os
from pathlib import Path
from typing import Any

import onnx

from einfuse._frontends.onnx.files import is_beside, read_model


def external_locations(path: Path) -> list[str]:
    """Of every tensor, in subgraphs, functions and attributes too. Any outside the folder is left for the importer."""
    locations: set[str] = set()
    pending: list[Any] = [read_model(path)]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            locations |= {entry.value for entry in message.external_data if entry.key == "location"}
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending += [value] if hasattr(value, "ListFields") else value
    return sorted(name for name in locations - {path.name} if isinstance(name, str) and is_beside(path, Path(name)))


def external_files(path: Path) -> list[str]:
    return [name for name in external_locations(path) if os.path.isfile(path.parent / name)]
