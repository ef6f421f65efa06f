"""Lists the files that hold a model's external data, so that the cache can tell when they change."""

import os
from pathlib import Path
from typing import Any

import onnx

from einfuse._frontends.onnx.files import is_beside, read_model


def external_files(path: Path) -> list[str]:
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
    inside = [name for name in locations - {path.name} if isinstance(name, str) and is_beside(path, Path(name))]
    return sorted(name for name in inside if os.path.isfile(path.parent / name))
