"""A node as its converter sees it, checked against the operator's schema; and the table of converters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import onnx
from onnx.defs import OpSchema

from einfuse._base.dtypes import Array
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.extensions import EARLY, ONLY_DEFAULTS, extension_schema
from einfuse._frontends.onnx.files import array_of
from einfuse._frontends.onnx.kinds import Coded, Container, type_of
from einfuse._ops.builder import Builder
from einfuse._ops.values import Values, single
from einfuse._tensor.ir import Tensor

_T = TypeVar("_T")
_OPTIONAL = OpSchema.FormalParameterOption.Optional
ML = "ai.onnx.ml"
_MOVES = "Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Slice"
MOVES = frozenset(f"{_MOVES} SpaceToDepth Split Squeeze Tile Transpose Unsqueeze".split())  # they compute nothing


class Signature:
    """One version of an operator. It copies what it needs out of the schema, each access to which is slow."""

    def __init__(self, schema: OpSchema) -> None:
        self.schema, self.version = schema, schema.since_version
        self.input_counts = range(schema.min_input, schema.max_input + 1)
        self.inputs = [
            (x.name, x.type_str, {name.replace(" ", "") for name in x.types}, x.option == _OPTIONAL)
            for x in schema.inputs
        ]
        self.outputs = [formal.type_str for formal in schema.outputs]
        self.mixed = {formal.type_str for formal in schema.inputs if not formal.is_homogeneous}
        attributes: dict[str, Any] = schema.attributes
        self.kinds = {name: int(attribute.type) for name, attribute in attributes.items()}
        self.required = [name for name, attribute in attributes.items() if attribute.required]
        self.defaults = {name: a.default_value for name, a in attributes.items() if a.default_value.type}
        self._only_defaults = ONLY_DEFAULTS.get(schema.name, {})

    def formal(self, place: int) -> tuple[str, str, set[str], bool]:
        """The name of an input, its type variable, the types that it may have, and whether it is optional."""
        return self.inputs[min(place, len(self.inputs) - 1)]

    def check(self, inputs: Sequence[Tensor | None], attributes: Mapping[str, onnx.AttributeProto]) -> None:
        if len(inputs) not in self.input_counts:
            raise ProgramError(f"the operator cannot take {len(inputs)} input(s)")
        bound: dict[str, str] = {}
        for place, tensor in enumerate(inputs):
            name, variable, allowed, is_optional = self.formal(place)
            if tensor is None:
                if not is_optional:
                    raise ProgramError(f"input {name} is missing")
            elif type_of(tensor).replace(" ", "") not in allowed:
                raise ProgramError(f"input {name} cannot be {_shown(tensor)}")
            elif variable not in self.mixed and bound.setdefault(variable, _shown(tensor)) != _shown(tensor):
                raise ProgramError(f"input {name} is {_shown(tensor)}, but must match an earlier {bound[variable]}")
        for name, attribute in attributes.items():
            if name not in self.kinds and not name.startswith("_") and not self._is_later_default(name, attribute):
                raise ProgramError(f"version {self.version} of the operator has no attribute {name!r}")
            if attribute.type != self.kinds.get(name, attribute.type):
                raise ProgramError(f"attribute {name!r} has the wrong type")
            if name in self._only_defaults and not _agree(attribute, self.defaults[name]):
                raise UnsupportedError(f"{name} is not supported")
        for name in self.required:
            if name not in attributes:
                raise ProgramError(f"attribute {name!r} is missing")

    def _is_later_default(self, name: str, attribute: onnx.AttributeProto) -> bool:
        newest = signature_of(self.schema.name, onnx.defs.onnx_opset_version())
        return newest is not None and name in newest.defaults and _agree(attribute, newest.defaults[name])


def _agree(a: onnx.AttributeProto, b: onnx.AttributeProto) -> bool:
    return bool(onnx.helper.get_attribute_value(a) == onnx.helper.get_attribute_value(b))


def _shown(x: Tensor) -> str:
    return type_of(x) if isinstance(x, Coded | Container) else str(x.dtype)


@functools.cache
def signature_of(operator: str, opset: int) -> Signature | None:
    """`opset` is that of the operator's domain."""
    if schema := extension_schema(operator):
        return Signature(schema)
    domain, _, name = operator.rpartition(".")
    opset = max(opset, EARLY.get(operator, 0))
    return Signature(onnx.defs.get_schema(name, opset, domain)) if onnx.defs.has(name, opset, domain) else None


@dataclass(frozen=True)
class Node:
    """`node["axis"]` is an attribute: as given, else this version's default, else None."""

    operator: str
    signature: Signature
    inputs: Sequence[Tensor | None]
    wanted: Sequence[bool]  # for each output, whether it has a name
    attributes: Mapping[str, onnx.AttributeProto]
    values: Values
    model_path: Path | None
    run_graph: Callable[[str, Sequence[Tensor]], list[Tensor]]  # the results of the subgraph in an attribute
    grows_state: bool = True  # whether the back end can, which makes it worth reading a size from data

    @property
    def version(self) -> int:
        """The opset in which the operator last changed."""
        return self.signature.version

    @property
    def outputs(self) -> int:
        return len(self.wanted)

    def __getitem__(self, name: str) -> Any:
        attribute = self.attributes.get(name, self.signature.defaults.get(name))
        value = None if attribute is None else onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return array_of(value, self.model_path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def delegate(self, g: Builder, operator: str, *inputs: Tensor | None) -> list[Tensor]:
        """The results of another operator on these inputs, with this node's attributes."""
        results = CONVERTERS[operator].convert(g, replace(self, operator=operator.rpartition(".")[2], inputs=inputs))
        return [results] if isinstance(results, Tensor) else [y for y in results if y is not None]

    def choice(self, name: str, meanings: Mapping[Any, _T]) -> _T:
        """What an attribute with a few possible values means."""
        if self[name] not in meanings:
            known = ", ".join(repr(key) for key in meanings if key is not None)
            raise UnsupportedError(f"{name}={self[name]!r} is not supported; it may be {known}")
        return meanings[self[name]]

    def optional(self, place: int) -> Tensor | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def input(self, place: int) -> Tensor:
        tensor = self.optional(place)
        if tensor is None:
            raise ProgramError(f"input {place} is missing")
        return tensor

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def _single(self, place: int) -> Tensor:
        return single(self.input(place), f"input {place}")

    def scalar(self, place: int) -> Expr:
        """The one element of an input, read when the model runs."""
        tensor = self._single(place)
        return tensor[[0] * tensor.rank]

    def array(self, place: int) -> Array:
        """The value of an input that must be constant."""
        return self.values.array(self.input(place))

    def indices(self, place: int) -> list[Index]:
        """The value of an input that may depend on sizes, but not on data."""
        return self.values.indices(self.input(place))

    def entries(self, place: int) -> list[Expr]:
        """The elements of a short input, evaluated as far as they can be when compiling."""
        return self.values.expressions(self.input(place))

    def entry(self, place: int) -> Expr:
        return self.values.expressions(self._single(place))[0]

    def extents(self, place: int) -> list[Index]:
        """The value of an input that holds extents. Those that depend on data are read during the run."""
        return list(map(self.values.extent, self.entries(place)))

    def extent(self, place: int) -> Index:
        return self.values.extent(self.entry(place))

    def number(self, place: int) -> Any:
        """The one element of an input that must be constant."""
        return self.values.array(self._single(place)).item()

    def index(self, place: int) -> Index:
        return self.values.indices(self._single(place))[0]

    def integers(self, name: str, place: int) -> list[int] | None:
        """Numbers that are an attribute in old opsets and an input in new ones."""
        if self.optional(place) is None:
            return self[name]  # type: ignore[no-any-return]
        return [self.values.number(index) for index in self.indices(place)]


Convert = Callable[[Builder, Node], Tensor | Sequence[Tensor | None]]


@dataclass(frozen=True)
class Converter:
    """`static` lists the inputs whose values it needs. Unless it `reads_codes`, it is given no `Coded` tensor."""

    convert: Convert
    static: tuple[int, ...] = ()
    reads_codes: bool = False


CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str, static: tuple[int, ...] = (), reads_codes: bool = False) -> Callable[[Convert], Convert]:
    def register(convert: Convert) -> Convert:
        CONVERTERS.update(dict.fromkeys(operators, Converter(convert, static, reads_codes)))
        return convert

    return register
