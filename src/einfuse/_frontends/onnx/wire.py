"""Cuts the weights out of a serialised model before it is parsed, since protobuf would copy each of them three times.

A large initializer becomes external data whose file is the model itself, and is then read straight into its array.
"""

import mmap
from collections.abc import Iterator

import onnx

LARGE = 1 << 16
# Model.graph, Graph.initializer, Tensor.raw_data
_PATH_TO_WEIGHTS = (7, 5, 9)
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def without_weights(data: mmap.mmap, file_name: str) -> bytes:
    """The model in `data`, referring to `file_name` for its weights. Raises ValueError if it is malformed."""

    def message(start: int, end: int, path: tuple[int, ...]) -> bytes:
        pieces, references = [], []
        for number, first, payload, last in _fields(data, start, end):
            if number != path[0] or last - payload < LARGE:
                pieces.append(data[first:last])
            elif len(path) > 1:
                inner = message(payload, last, path[1:])
                pieces += [_encoded(number << 3 | _DELIMITED), _encoded(len(inner)), inner]
            else:
                location = {"location": file_name, "offset": str(payload), "length": str(last - payload)}
                reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
                for key, value in location.items():
                    reference.external_data.add(key=key, value=value)
                references.append(reference.SerializeToString())
        # The last value of a field wins, and a tensor may state that its data is not external.
        return b"".join(pieces + references)

    return message(0, len(data), _PATH_TO_WEIGHTS)


def _fields(data: mmap.mmap, place: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each field of a message: its number, and where it starts, where its payload starts, and where it ends."""
    while place < end:
        tag, payload = _decoded(data, place, end)
        if tag & 7 == _VARINT:
            _, last = _decoded(data, payload, end)
        elif tag & 7 == _DELIMITED:
            length, payload = _decoded(data, payload, end)
            last = payload + length
        else:
            last = payload + _FIXED_WIDTHS.get(tag & 7, end)
        if last > end:
            raise ValueError("a field runs past the end of its message")
        yield tag >> 3, place, payload, last
        place = last


def _decoded(data: mmap.mmap, place: int, end: int) -> tuple[int, int]:
    """The varint at `place`, and where it ends."""
    value = 0
    for count, byte in enumerate(data[place : min(place + 10, end)]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, place + count + 1
    raise ValueError("a number runs past the end of its message")


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])
