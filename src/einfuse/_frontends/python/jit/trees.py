"""Arguments and results: tuples, lists, dicts and dataclasses, nested around leaves."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

Structure = Any  # nested tuples, which can be hashed
_DICTS = (dict, OrderedDict)


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves. The structure of a leaf is None."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return kind, None, tuple([flatten(item, leaves) for item in tree])
    if kind in _DICTS or hasattr(kind, "__dataclass_fields__"):
        items = tree if kind in _DICTS else _attributes(tree)
        return kind, tuple(items), tuple([flatten(item, leaves) for item in items.values()])
    leaves.append(tree)
    return None


def _attributes(instance: Any) -> dict[str, Any]:
    fields = [field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name)]
    return {name: getattr(instance, name) for name in fields} | getattr(instance, "__dict__", {})


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, names, parts = structure
    items = [unflatten(part, leaves) for part in parts]
    if names is None:
        return kind(items) if kind is tuple or kind is list else kind._make(items)
    if kind in _DICTS:
        return kind(zip(names, items, strict=True))
    instance = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def paths(structure: Any, prefix: str) -> Iterator[str]:
    """A name for each leaf."""
    if structure is None:
        yield prefix
    else:
        _, names, parts = structure
        for name, part in zip(names or range(len(parts)), parts, strict=True):
            yield from paths(part, f"{prefix}_{name}")
