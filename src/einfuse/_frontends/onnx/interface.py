"""What a model says about itself, in the terms of ONNX Runtime's sessions."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from einfuse._base.errors import ProgramError
from einfuse._frontends.onnx.files import check_format, read_model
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


class Interface:
    """`source` is the model as `compile` takes it."""

    def __init__(self, stored: Path | bytes) -> None:
        model = read_model(stored) if isinstance(stored, Path) else _parsed(stored)
        graph = model.graph
        self.source: Path | onnx.ModelProto = model
        if isinstance(stored, Path):
            self.source = stored if stored.suffix.lower() == ".onnx" else _with_weights(stored)
        constants = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        inputs = [info for info in graph.input if info.name not in constants]
        self.inputs, self.outputs = list(map(_declared, inputs)), list(map(_declared, graph.output))
        self.overridable = constants.intersection(info.name for info in graph.input)
        self.has_ranks = all(info.type.tensor_type.HasField("shape") for info in inputs)
        properties = {entry.key: entry.value for entry in model.metadata_props}
        about = (model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string)
        self.metadata = ModelMetadata(*about, model.model_version, properties)

    def with_unrelated_sizes(self) -> onnx.ModelProto:
        """The model, without its claim that the inputs' extents of one name are equal."""
        model = onnx.ModelProto()
        model.CopyFrom(_with_weights(self.source) if isinstance(self.source, Path) else self.source)
        for info in model.graph.input:
            for dimension in info.type.tensor_type.shape.dim:
                dimension.ClearField("dim_param")
        return model


def inferred(declared: NodeArg, result: Port) -> NodeArg:
    """An output, with the type and the numbers that compiling found."""
    names = declared.shape if len(declared.shape) == len(result.shape) else [None] * len(result.shape)
    shape = [name if extent.value is None else extent.value for name, extent in zip(names, result.shape, strict=True)]
    return NodeArg(declared.name, _type_name(onnx.helper.np_dtype_to_tensor_dtype(result.dtype.numpy)), shape)


def _with_weights(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, "protobuf")
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ProgramError(f"cannot read the external data of {path}: {error}") from None


def _parsed(data: bytes) -> onnx.ModelProto:
    check_format(data, "the model")
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ProgramError("the bytes are not an ONNX model, or are truncated") from None
    return model


def _type_name(code: int) -> str:
    known = code in onnx.TensorProto.DataType.values()
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower() if known else code})"


def _declared(info: onnx.ValueInfoProto) -> NodeArg:
    tensor = info.type.tensor_type
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    ]
    return NodeArg(info.name, _type_name(tensor.elem_type), shape)
