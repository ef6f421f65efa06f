"""A graph's inputs and outputs as the plain tensors that `boundary` converts them to and from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx.helper import make_tensor_value_info

from einfuse._base.errors import UnsupportedError
from einfuse._base.limits import MOST_AXES_IN_A_SEQUENCE
from einfuse._expr.index import as_index
from einfuse._frontends.boundary import Boundary, check_name, port_name
from einfuse._frontends.onnx.files import CODED, code_of, dtype_of, name_of
from einfuse._frontends.onnx.graphs import check_text
from einfuse._frontends.onnx.kinds import STRING, Coded, Container, MapValue, OptionalValue, Rows, SequenceValue
from einfuse._ops import sequences
from einfuse._ops.builder import Builder
from einfuse._runtime.plan import Port
from einfuse._tensor.ir import Tensor


def _numpy_name(code: int) -> str:
    return "string" if code == STRING else onnx.helper.tensor_dtype_to_np_dtype(code).name


def _unwrapped(declared: onnx.TypeProto) -> onnx.TypeProto:
    return declared.optional_type.elem_type if declared.HasField("optional_type") else declared


def _element(info: onnx.ValueInfoProto) -> Any:
    """The type of the tensors in a sequence or an optional."""
    inner = _unwrapped(info.type)
    inner = inner.sequence_type.elem_type if inner.HasField("sequence_type") else inner
    if not inner.HasField("tensor_type") or inner.tensor_type.elem_type in CODED:
        kind = inner.WhichOneof("value") or "missing_type"
        kind = name_of(inner.tensor_type.elem_type) if kind == "tensor_type" else kind.removesuffix("_type")
        raise UnsupportedError(f"input {info.name!r}: the type {kind} is not supported there")
    return inner.tensor_type


def _shape(tensor: Any) -> list[int | None] | None:
    extents = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim]
    return extents if tensor.HasField("shape") else None


def input_ports(info: onnx.ValueInfoProto) -> list[onnx.ValueInfoProto]:
    name, declared = info.name, info.type
    check_text([name])
    check_name(name)

    def port(part: str, code: int, extents: list[Any], **description: Any) -> onnx.ValueInfoProto:
        return make_tensor_value_info(
            port_name(name, part, **description), code_of(CODED.get(code) or dtype_of(code)), extents
        )

    if declared.HasField("tensor_type"):
        if (code := declared.tensor_type.elem_type) not in CODED:
            return [info]
        coded = onnx.ValueInfoProto(name=port_name(name, "coded", type=_numpy_name(code)), type=declared)
        coded.type.tensor_type.elem_type = code_of(CODED[code])
        return [coded]
    if declared.HasField("map_type"):
        codes = {"keys": declared.map_type.key_type, "values": declared.map_type.value_type.tensor_type.elem_type}
        return [port(part, code, [f"{name}.count"], type=_numpy_name(code)) for part, code in codes.items()]
    element, is_tensor = _element(info), _unwrapped(declared).HasField("tensor_type")
    return [
        port("data", element.elem_type, [f"{name}.size"], type=str(dtype_of(element.elem_type)), shape=_shape(element)),
        port("table", onnx.TensorProto.INT64, [f"{name}.count", 2 + MOST_AXES_IN_A_SEQUENCE]),
        *[port("present", onnx.TensorProto.BOOL, [], tensor=is_tensor)] * declared.HasField("optional_type"),
    ]


def input_value(g: Builder, info: onnx.ValueInfoProto, tensors: Mapping[str, Tensor]) -> Tensor:
    parts, declared = [tensors[port.name] for port in input_ports(info)], info.type

    def typed(x: Tensor, code: int) -> Tensor:
        return Coded(x, code) if code in CODED else x

    if declared.HasField("tensor_type"):
        return typed(parts[0], declared.tensor_type.elem_type)
    if declared.HasField("map_type"):
        codes = declared.map_type.key_type, declared.map_type.value_type.tensor_type.elem_type
        return MapValue(*map(typed, parts, codes))
    shape = _shape(_element(info))
    outlines = None if shape is None else frozenset([tuple(None if n is None else as_index(n) for n in shape)])
    items = sequences.from_tensors(g, parts[0], parts[1], outlines)
    return (
        OptionalValue(parts[2], items, _unwrapped(declared).HasField("tensor_type"))
        if parts[2:]
        else SequenceValue(items)
    )


def output_ports(g: Builder, name: str, value: Tensor) -> dict[str, Tensor]:
    check_name(name)
    if isinstance(value, Coded):
        return {port_name(name, "coded", type=_numpy_name(value.code), texts=sorted(value.texts)): value.held}
    if isinstance(value, Rows):
        return {port_name(name, "rows", keys=value.keys): value.values}
    if not isinstance(value, Container):
        return {name: value}
    if not isinstance(value, SequenceValue | OptionalValue):
        raise UnsupportedError(f"output {name!r}: the type {value.type} is not supported there")
    if isinstance(value.items, sequences.Listed) and value.items.items:
        ports = {port_name(name, str(place)): item for place, item in enumerate(value.items.items)}
    else:
        items = sequences.ragged(g, value.items)
        ports = {port_name(name, "data"): items.data, port_name(name, "table"): items.table}
    if isinstance(value, OptionalValue):
        ports[port_name(name, "present", tensor=value.is_tensor)] = value.present
    return ports


def declared_by(ports: Sequence[Port]) -> Iterator[onnx.ValueInfoProto]:
    """The inputs or the outputs that a compiled module's ports stand for."""
    by_name = {port.name: port for port in ports}

    def tensor(name: str, description: Mapping[str, Any]) -> onnx.TypeProto:
        port, element = by_name[name], description.get("type", str(by_name[name].dtype))
        code = next((code for code in CODED if _numpy_name(code) == element), code_of(port.dtype))
        shape = [n.value if n.value is not None else None if "#" in str(n) else str(n) for n in port.shape]
        return onnx.helper.make_tensor_type_proto(code, shape)

    for name, parts in Boundary(by_name).values.items():
        declared = tensor(*next(iter(parts.values())))
        if "keys" in parts:
            declared = onnx.helper.make_map_type_proto(declared.tensor_type.elem_type, tensor(*parts["values"]))
        elif "rows" in parts:
            key = STRING if isinstance(parts["rows"][1]["keys"][0], str) else onnx.TensorProto.INT64
            declared = onnx.helper.make_map_type_proto(key, declared)
        if parts.keys() & {"data", "0", "rows"} and not ("present" in parts and parts["present"][1]["tensor"]):
            declared = onnx.helper.make_sequence_type_proto(declared)
        yield onnx.ValueInfoProto(
            name=name, type=onnx.helper.make_optional_type_proto(declared) if "present" in parts else declared
        )
