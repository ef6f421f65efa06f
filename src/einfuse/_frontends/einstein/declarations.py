"""Type names, named sizes and `input_dict`."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import InputError, ProgramError
from einfuse._expr.index import LARGEST_SIZE, Index, Size, as_index
from einfuse._tensor.ir import Input, Tensor

Sizes = Mapping[str, Index]  # what each named size stands for
Dimension = tuple[str | None, int]  # its name, if it has one, and the number written for it

_DTYPES = {x.value: x for x in DType if x is not DType.BOOL} | {"float": DType.FLOAT32}


def dtype_named(name: object) -> DType:
    if not isinstance(name, str):
        raise ProgramError("a type name is needed here, such as `float32`")
    if "@" in name:
        raise ProgramError(f"{name} is an opaque type, which only a vendor's back end knows; use a plain one")
    if name not in _DTYPES:
        raise ProgramError(f"unknown type {name}; use one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def dimension(written: object) -> Dimension:
    """A dimension from `8`, `"8"` or `"batch:8"`."""
    name = None
    if isinstance(written, str) and (found := re.fullmatch(r"\s*(?:(\w+)\s*:\s*)?([0-9]{1,20})\s*", written)):
        name, written = found[1], int(found[2])
    if type(written) is not int or not 0 <= written <= LARGEST_SIZE:
        raise ProgramError("an extent must be a plain integer from 0 to 2^47, or a named one such as n:1024")
    return name, written


def extent_of(written: Dimension, sizes: Sizes) -> Index:
    """A name that no input carries could get no other value at the call, so it stands for its number."""
    name, number = written
    return sizes[name] if name is not None and name in sizes else as_index(number)


def sizes_in(tensors: Iterable[Tensor]) -> dict[str, Index]:
    return {var.name: var.index for t in tensors for extent in t.shape for var in extent.vars if isinstance(var, Size)}


def declare_inputs(input_dict: object, shapes: Mapping[str, Sequence[int]]) -> tuple[dict[str, Input], Sizes]:
    """The inputs and the named sizes, with those that `shapes` pins as numbers."""
    declared: dict[str, tuple[DType, list[Dimension]]] = {}
    for name, description in _entries(input_dict):
        try:
            declared[name] = _describe(description)
        except ProgramError as error:
            raise ProgramError(f"input {name}: {error}") from None
    sizes = {name: Size(name).index for _, dims in declared.values() for name, _ in dims if name is not None}
    sizes |= _pinned({name: dims for name, (_, dims) in declared.items()}, shapes)
    inputs = [Input(name, [extent_of(dim, sizes) for dim in dims], dtype) for name, (dtype, dims) in declared.items()]
    return {tensor.name: tensor for tensor in inputs}, sizes


def _entries(input_dict: object) -> Iterable[tuple[str, object]]:
    entries = list(input_dict.items()) if isinstance(input_dict, dict) else input_dict
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str) for entry in entries
    ):
        raise ProgramError("input_dict must map names to descriptions")
    return entries


def _describe(description: object) -> tuple[DType, list[Dimension]]:
    match description:
        case {"dtype": dtype, "shape": [*shape]}:
            return dtype_named(dtype), [dimension(written) for written in shape or [1]]
        case str() if found := re.fullmatch(r"([^\[]+)\[(.*)\]", description.strip(), re.DOTALL):
            items = found[2].strip().removesuffix(",") or "1"
            return dtype_named(found[1].strip()), [dimension(item.strip(" '\"`")) for item in items.split(",")]
    raise ProgramError('describe it as {"dtype": "float32", "shape": [2, 3]} or as "float32[2, 3]"')


def _pinned(declared: Mapping[str, list[Dimension]], shapes: Mapping[str, Sequence[int]]) -> dict[str, Index]:
    pins: dict[str, tuple[int, str]] = {}
    for name, given in shapes.items():
        if name not in declared:
            raise InputError(f"shapes names {name}, but the inputs are: {', '.join(declared) or 'none'}")
        try:
            shape = [dimension(operator.index(extent))[1] for extent in given] or [1]
        except (TypeError, ProgramError):
            raise InputError(f"the shape of {name} must be a list of sizes, not {given}") from None
        dims = declared[name]
        if len(shape) != len(dims) or any(size is None and n != m for (size, n), m in zip(dims, shape, strict=True)):
            written = ", ".join(size or str(number) for size, number in dims)
            raise InputError(f"shapes gives {name} the shape {shape}, but it is declared as [{written}]")
        for (size, _), extent in zip(dims, shape, strict=True):
            if size is not None and (first := pins.setdefault(size, (extent, name)))[0] != extent:
                raise InputError(
                    f"shapes makes the size {size} both {first[0]} (in {first[1]}) and {extent} (in {name})"
                )
    return {size: as_index(extent) for size, (extent, _) in pins.items()}
