"""A subset of Python that `compiler.py` turns into LLVM IR, so that native code has names and types and needs no C.

Every value is a word of 64 bits: an `int` or `bool`, which wraps; or the address of a `Record`, a `Row` or a function,
which is false if null. `//`, `%` and `>>` take their operands as unsigned. A function may assign, branch, loop with
`while` or over a `range`, and call other native functions, `min`, `max`, `abs`, `typing.cast` and what is defined here.
Names from outside a function are constants. One that only computes on its arguments also runs as ordinary Python.
"""

import enum
import functools
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
Int32 = Annotated[int, "int32"]  # C's int, as an argument or a result
WORD = 8


class Record:
    """A structure with a word for each annotated field. Instances describe constant data."""

    def __init__(self, **fields: Any) -> None:
        kind: type = type(self)
        vars(self).update(dict.fromkeys(annotations_of(kind), 0), **fields)


@functools.cache
def annotations_of(owner: Callable[..., Any]) -> dict[str, Any]:
    """The fields of a record, or the parameters and then the result of a function."""
    return typing.get_type_hints(owner, include_extras=True)


class Row(Generic[T]):
    """An array of words, or of whole records."""

    def __getitem__(self, place: int) -> T:
        raise NotImplementedError

    def __setitem__(self, place: int, value: T) -> None:
        raise NotImplementedError


class Linkage(enum.Enum):
    NATIVE = enum.auto()
    ENTRY = enum.auto()
    FOREIGN = enum.auto()
    PROVIDED = enum.auto()


linkages: dict[Callable[..., Any], Linkage] = {}


def native(function: Function) -> Function:
    linkages[function] = Linkage.NATIVE
    return function


def entry(function: Function) -> Function:
    """Called from outside, by the system's convention."""
    linkages[function] = Linkage.ENTRY
    return function


def foreign(function: Function) -> Function:
    """Declares the C function of this name."""
    linkages[function] = Linkage.FOREIGN
    return function


def provided(function: Function) -> Function:
    """Declares a function that each system or processor defines in its own way, under the same name."""
    linkages[function] = Linkage.PROVIDED
    return function


@dataclass(frozen=True)
class Symbol:
    """The address of code or data that is defined elsewhere."""

    name: str


def _intrinsic(*_: Any) -> Any:
    raise NotImplementedError("this exists only in machine code")


def size_of(record: type) -> int:
    return WORD * len(annotations_of(record))


def address_of(place: object) -> int:
    return int(_intrinsic(place))


def on_stack(words: int) -> Row[int]:
    """Memory that lasts until the function returns."""
    return typing.cast(Row[int], _intrinsic(words))


def load_byte(address: int) -> int:
    return int(_intrinsic(address))


# The first argument of these is a field or an element. All are sequentially consistent, and return what it held.
def atomic_load(place: int) -> int:
    return int(_intrinsic(place))


def atomic_swap(place: int, value: int) -> int:
    return int(_intrinsic(place, value))


def atomic_add(place: int, value: int) -> int:
    return int(_intrinsic(place, value))


def atomic_min(place: int, value: int) -> int:
    return int(_intrinsic(place, value))


def atomic_max(place: int, value: int) -> int:
    return int(_intrinsic(place, value))


def compare_and_swap(place: int, expected: int, value: int) -> int:
    return int(_intrinsic(place, expected, value))
