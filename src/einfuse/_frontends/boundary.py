"""Feeds and results that are not plain tensors: text, narrow types, sequences, optionals and maps.

Compiled code sees each as one or more plain tensors, whose names say which part of what they are. So the cache and a
saved module need nothing more to convert at the call. Text is held as its 64-bit hash.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._base.limits import MOST_AXES_IN_A_SEQUENCE

Texts = dict[int, str]  # by their hashes
_Parts = dict[str, tuple[str, dict[str, Any]]]  # for each part of a value, its port and its description
_MARK = " <einfuse "
_EMPTY = xxhash.xxh3_64_intdigest(b"")


def port_name(name: str, part: str, **description: Any) -> str:
    return name + _MARK + json.dumps({"part": part, **description}).replace("<", r"\u003c") + ">"


def value_name(port: str) -> str:
    return port.partition(_MARK)[0]


def check_name(name: str) -> None:
    if _MARK in name:
        raise UnsupportedError(f"the name {name!r} contains {_MARK!r}, which is reserved")


def hash_of(text: str) -> int:
    """That of the empty string is 0, which is what padding fills with."""
    return (int(xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape")) ^ _EMPTY) + 2**63) % 2**64 - 2**63


def hashed(values: Any, texts: Texts) -> Array:
    """An array of str or bytes as int64. What was hashed is added to `texts`."""
    array = np.asarray(values, object)
    found = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in array.flat]
    if wrong := [x for x in found if not isinstance(x, str)]:
        raise TypeError(f"{wrong[0]!r} is not a string")
    hashes = list(map(hash_of, found))
    texts.update(zip(hashes, found, strict=True))
    return np.array(hashes, np.int64).reshape(array.shape)


def stored(array: Array) -> Array:
    """An array of a narrow type in bytes: the values of integers, and the codes of floats."""
    name = array.dtype.name
    return array.view(np.uint8) if name.startswith("float") else array.astype(f"{name.rstrip('24')}8")


def _narrow_type(name: str) -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


class Boundary:
    """The values that some ports stand for, in order."""

    def __init__(self, ports: Iterable[str]) -> None:
        self.values: dict[str, _Parts] = {}
        for port in ports:
            name, _, text = port.partition(_MARK)
            description = json.loads(text[:-1]) if text else {"part": "plain"}
            description["texts"] = {hash_of(text): text for text in description.get("texts", ())}
            self.values.setdefault(name, {})[description["part"]] = port, description
        self.special = {name: parts for name, parts in self.values.items() if "plain" not in parts}

    def encode(self, feeds: Mapping[str, Any], texts: Texts) -> dict[str, Any]:
        ports = dict(feeds)
        for name, parts in self.special.items():
            if name not in feeds and "present" not in parts:
                raise InputError(f"missing input {name!r}; the feeds are {list(feeds)}")
            try:
                arrays = _encoded(ports.pop(name, None), parts, texts)
            except (AttributeError, OverflowError, TypeError, ValueError) as error:
                raise InputError(f"input {name!r} cannot be read: {error}") from None
            ports |= {parts[part][0]: array for part, array in arrays.items()}
        return ports

    def decode(self, results: Mapping[str, Array], texts: Texts) -> dict[str, Any]:
        return {
            name: _decoded(results, parts, texts) if name in self.special else results[name]
            for name, parts in self.values.items()
        }


boundary_of = functools.lru_cache(256)(Boundary)


def _elements(value: Any, dtype: str, texts: Texts) -> Array:
    if dtype == "string":
        return hashed(value, texts)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name != dtype:
        raise TypeError(f"it must hold {dtype}, not {value.dtype}")
    if not hasattr(np, dtype) and dtype != "bfloat16":
        return stored(np.asarray(value, _narrow_type(dtype)))
    return np.asarray(value).astype(dtype, casting="same_kind") if np.size(value) else np.asarray(value, dtype)


def _encoded(value: Any, parts: _Parts, texts: Texts) -> dict[str, Array]:
    if "coded" in parts:
        return {"coded": _elements(value, parts["coded"][1]["type"], texts)}
    if "keys" in parts:
        (mapping,) = value if isinstance(value, list) else [value]
        contents = {"keys": list(mapping.keys()), "values": list(mapping.values())}
        return {part: _elements(items, parts[part][1]["type"], texts) for part, items in contents.items()}
    arrays, declared = {}, parts["data"][1]
    if "present" in parts:
        arrays["present"] = np.array(value is not None)
        value = [] if value is None else [value] if parts["present"][1]["tensor"] else value
    if not isinstance(value, list | tuple):
        raise TypeError(f"a sequence is a list of arrays, not a {type(value).__name__}")
    items, shape = [_elements(item, declared["type"], texts) for item in value], declared["shape"]
    table, start = np.zeros((len(items), 2 + MOST_AXES_IN_A_SEQUENCE), np.int64), 0
    for row, item in zip(table, items, strict=True):
        if item.ndim > MOST_AXES_IN_A_SEQUENCE:
            raise ValueError(f"an element of a sequence may have at most {MOST_AXES_IN_A_SEQUENCE} axes")
        pairs = zip(shape or (), item.shape, strict=False)
        if shape is not None and (item.ndim != len(shape) or any(wanted not in (None, n) for wanted, n in pairs)):
            raise ValueError(f"its elements must have the shape {shape}, not {list(item.shape)}")
        row[: 2 + item.ndim], start = (start, item.ndim, *item.shape), start + item.size
    return arrays | {"data": np.concatenate([np.zeros(0, declared["type"]), *map(np.ravel, items)]), "table": table}


@functools.cache
def _dict_maker(count: int) -> Any:
    """Takes the keys, and then the values. A display is several times faster than `dict(zip(keys, values))`."""
    keys, values = (", ".join(f"{letter}{place}" for place in range(count)) for letter in "kv")
    return eval(f"lambda {keys}: lambda {values}: {{{', '.join(f'k{place}: v{place}' for place in range(count))}}}")


def _decoded(results: Mapping[str, Array], parts: _Parts, texts: Texts) -> Any:
    if "rows" in parts:
        port, description = parts["rows"]
        return list(map(_dict_maker(len(keys := description["keys"]))(*keys), *results[port].T.tolist()))
    if "coded" in parts:
        port, description = parts["coded"]
        array, dtype, known = results[port], description["type"], description["texts"]
        if dtype == "string":
            found = [known.get(code) or texts.get(code, "") for code in array.ravel().tolist()]
            return np.array(found, object).reshape(array.shape)
        return array.view(_narrow_type(dtype)) if dtype.startswith("float") else array.astype(_narrow_type(dtype))
    if "data" in parts:
        data = results[parts["data"][0]]
        shapes = [(start, extents[:rank]) for start, rank, *extents in results[parts["table"][0]].tolist()]
        items = [data[start : start + math.prod(shape)].reshape(shape) for start, shape in shapes]
    else:
        items = [results[port] for part, (port, _) in parts.items() if part != "present"]
    if "present" not in parts:
        return items
    port, description = parts["present"]
    return None if not results[port] else items[0] if description["tensor"] else items
