"""What a model says about itself, in the terms of ONNX Runtime's sessions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from einfuse._base.dtypes import Array
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._frontends.onnx.external import with_weights
from einfuse._frontends.onnx.files import check_format, code_of, name_of, read_model
from einfuse._frontends.onnx.inputs import with_defaults
from einfuse._frontends.onnx.ports import declared_by
from einfuse._runtime.plan import Port


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. An extent is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Interface:
    """`source` is the model as `compile` takes it. `overridable` are the inputs that have defaults."""

    source: Path | onnx.ModelProto
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    has_ranks: bool
    metadata: ModelMetadata

    @staticmethod
    def read(stored: Path | bytes, initializers: Mapping[str, Array]) -> "Interface":
        """`initializers` take the places of the model's own."""
        model = read_model(stored) if isinstance(stored, Path) else _parsed(stored)
        if isinstance(stored, Path) and stored.suffix.lower() == ".onnx" and not initializers:
            return Interface._of(model, stored)
        for tensor in model.graph.initializer:
            if tensor.name in initializers:
                tensor.CopyFrom(onnx.numpy_helper.from_array(initializers[tensor.name], tensor.name))
        return Interface._of(model, with_weights(model, stored) if isinstance(stored, Path) else model)

    @staticmethod
    def of_ports(feeds: Sequence[Port], results: Sequence[Port]) -> "Interface":
        """For a saved module, which has no model."""
        model = onnx.ModelProto()
        model.graph.input.extend(declared_by(feeds))
        model.graph.output.extend(declared_by(results))
        return Interface._of(model, model)

    @staticmethod
    def _of(model: onnx.ModelProto, source: Path | onnx.ModelProto) -> "Interface":
        graph, defaults = model.graph, set(with_defaults(model.graph))
        inputs = [info for info in graph.input if info.name not in defaults]
        overridable = [info for info in graph.input if info.name in defaults]
        has_ranks = all(x.type.tensor_type.HasField("shape") for x in inputs if x.type.HasField("tensor_type"))
        properties = {entry.key: entry.value for entry in model.metadata_props}
        about = (model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string)
        declared = (list(map(_declared, infos)) for infos in (inputs, graph.output, overridable))
        return Interface(
            source,
            next(declared),
            next(declared),
            next(declared),
            has_ranks,
            ModelMetadata(*about, model.model_version, properties),
        )

    def _whole(self) -> onnx.ModelProto:
        return with_weights(read_model(self.source), self.source) if isinstance(self.source, Path) else self.source

    def write(self, path: Path) -> None:
        """The model as it is, with its weights inside. It never overwrites its own file."""
        if path.suffix.lower() == ".ort":
            raise UnsupportedError(f"{path}: einfuse does not write ONNX Runtime's own .ort format")
        if not (isinstance(self.source, Path) and path.exists() and path.samefile(self.source)):
            path.write_bytes(self._whole().SerializeToString())


def inferred(declared: NodeArg, result: Port) -> NodeArg:
    """An output, with the type and the numbers that compiling found."""
    names = declared.shape if len(declared.shape) == len(result.shape) else [None] * len(result.shape)
    shape = [name if extent.value is None else extent.value for name, extent in zip(names, result.shape, strict=True)]
    return NodeArg(declared.name, f"tensor({name_of(code_of(result.dtype))})", shape)


def _parsed(data: bytes) -> onnx.ModelProto:
    check_format(data, "the model")
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ProgramError("the bytes are not an ONNX model, or are truncated") from None
    return model


def _type_name(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({name_of(declared.map_type.key_type)},{_type_name(declared.map_type.value_type)})"
    return f"tensor({name_of(declared.tensor_type.elem_type)})"


def _declared(info: onnx.ValueInfoProto) -> NodeArg:
    inner = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    dims = inner.tensor_type.shape.dim
    shape = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims]
    return NodeArg(info.name, _type_name(info.type), shape)
