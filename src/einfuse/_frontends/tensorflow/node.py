"""A node as its converter sees it; and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._frontends.tensorflow.files import dtype_of
from einfuse._ops.builder import Builder
from einfuse._ops.values import Values, single
from einfuse._tensor.ir import Tensor

_T = TypeVar("_T")
_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list or a `TensorArray`: `rows` if it has any, and then the `writes`, each of places and their values."""

    length: Index
    rows: Tensor | None = None
    writes: tuple[tuple[Tensor, Tensor], ...] = ()
    grows: bool = False
    is_changing: bool = False  # in a loop, which knows only the writes of its own trip


Value = Tensor | TensorList


def attribute(proto: Any, name: str, default: Any = _REQUIRED) -> Any:
    """A graph may leave out the attributes that have their default values."""
    kind = proto.attr[name].WhichOneof("value") if name in proto.attr else None
    if kind is None or kind == "placeholder":
        if default is _REQUIRED or kind:
            raise ProgramError(f"attribute {name!r} has no value")
        return default
    value = getattr(proto.attr[name], kind)
    if kind == "list":
        return list(value.i) or [text.decode(errors="replace") for text in value.s] or list(value.func)
    return value.decode(errors="replace") if kind == "s" else value


@dataclass(frozen=True)
class Node:
    proto: Any
    inputs: Sequence[Value]
    values: Values

    @property
    def operator(self) -> str:
        return str(self.proto.op)

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        return attribute(self.proto, name, default)

    def choice(self, name: str, meanings: Mapping[str, _T], default: Any = _REQUIRED) -> _T:
        if (value := self.get(name, default)) not in meanings:
            raise UnsupportedError(f"{name}={value!r} is not supported; it may be {', '.join(map(repr, meanings))}")
        return meanings[value]

    def dtype(self, name: str, default: DType) -> DType:
        return dtype_of(self.get(name)) if name in self.proto.attr else default

    def value(self, place: int, kind: type[_T]) -> _T:
        if not -len(self.inputs) <= place < len(self.inputs) or not isinstance(value := self.inputs[place], kind):
            raise ProgramError(f"input {place} is missing, or is not a {kind.__name__}")
        return value

    def input(self, place: int) -> Tensor:
        return self.value(place, Tensor)

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def operands(self) -> list[Tensor]:
        return [self.input(place) for place in range(max(len(self.inputs), 1))]

    def _single(self, place: int) -> Tensor:
        return single(self.input(place), f"input {place}")

    def scalar(self, place: int) -> Expr:
        """The one element of an input, read when the graph runs."""
        return self._single(place)[[0] * self.input(place).rank]

    def _counted(self, place: int, count: int | None, found: list[_T]) -> list[_T]:
        if count not in (None, len(found)):
            raise ProgramError(f"input {place} has {len(found)} elements instead of {count}")
        return found

    def entries(self, place: int, count: int | None = None) -> list[Expr]:
        return self._counted(place, count, self.values.expressions(self.input(place)))

    def extents(self, place: int, count: int | None = None) -> list[Index]:
        """The elements of an input. Those that come from data must not be negative."""
        return list(map(self.values.extent, self.entries(place, count)))

    def offsets(self, place: int, count: int | None = None) -> list[Index]:
        return [self.values.known(entry) or self.values.offset(entry) for entry in self.entries(place, count)]

    def numbers(self, place: int, count: int | None = None) -> list[int]:
        """The elements of an input that must be constant."""
        return self._counted(place, count, list(map(self.values.number, self.values.indices(self.input(place)))))

    def number(self, place: int) -> int:
        return self.numbers(place, 1)[0]


Convert = Callable[[Builder, Node], Value | Sequence[Value]]
CONVERTERS: dict[str, Convert] = {}


def converts(operators: str) -> Callable[[Convert], Convert]:
    def register(convert: Convert) -> Convert:
        CONVERTERS.update(dict.fromkeys(operators.split(), convert))
        return convert

    return register
