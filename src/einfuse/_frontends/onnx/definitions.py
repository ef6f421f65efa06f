"""Operators that need no converter, because the standard defines each as a function of others."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from einfuse._base.errors import ProgramError
from einfuse._frontends.onnx.files import code_of
from einfuse._frontends.onnx.kinds import SequenceValue, element_type
from einfuse._frontends.onnx.node import Signature
from einfuse._tensor.ir import Tensor

DEFINED_BY_FUNCTION = frozenset(
    {
        "AffineGrid",
        "Attention",
        "BlackmanWindow",
        "CausalConvWithState",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "LogCumSumExp",
        "MeanVarianceNormalization",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "RotaryEmbedding",
        "SequenceMap",
        "SoftmaxCrossEntropyLoss",
        "SwiGLU",
        "Unpack",
    }
)


def definition(
    signature: Signature,
    node: onnx.NodeProto,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, onnx.AttributeProto],
) -> onnx.FunctionProto:
    """The operator's function, which may depend on the attributes and on the types of the inputs."""
    schema: Any = signature.schema  # onnx declares no types for these methods
    if schema.context_dependent_function_opset_versions:
        call = onnx.NodeProto(op_type=node.op_type, output=node.output)
        call.input.extend("" if tensor is None else f"x{place}" for place, tensor in enumerate(inputs))
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        opset, types = max(schema.context_dependent_function_opset_versions), list(map(_serialized_type, inputs))
        try:
            data = schema.get_context_dependent_function_with_opset_version(opset, call.SerializeToString(), types)
        except onnx.shape_inference.InferenceError as error:
            raise ProgramError(str(error)) from None
    else:
        data = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    if not data:
        raise ProgramError("the operator is not defined for these attributes and shapes, or needs them pinned")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return function


def _serialized_type(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return b""
    if isinstance(tensor, SequenceValue):
        declared = onnx.helper.make_tensor_type_proto(code_of(tensor.items.dtype), None)
        return bytes(onnx.helper.make_sequence_type_proto(declared).SerializeToString())
    declared = onnx.helper.make_tensor_type_proto(element_type(tensor), [extent.value for extent in tensor.shape])
    return bytes(declared.SerializeToString())
