"""The schemas of the operators that ONNX Runtime adds to the standard, and that its tools write.

An input is `name:type`, optional after `?` and repeated after `*`. One that is not listed is refused. An attribute has
its default, or else its type.
"""

from typing import Any

import onnx
from onnx.defs import OpSchema

MICROSOFT = "com.microsoft"
_FLOATS, _BYTES = ["float", "float16", "bfloat16", "double"], ["int8", "uint8"]
_MINIFLOATS = ["float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float4e2m1"]
_TYPES = {"T": _FLOATS, "V": _FLOATS, "I": ["int32"], "L": ["int64"], "B": ["uint8"], "Z": ["uint8", *_FLOATS]}
_TYPES |= {"Q": _BYTES, "R": _BYTES, "S": _BYTES, "M": [*_BYTES, "float"], "C": ["bool"], "J": ["int32", "int64"]}
_TYPES |= {"W": [*_BYTES, "int4", "uint4", "int16", "uint16", "int32"], "G": ["int4", "uint4", "uint8", *_MINIFLOATS]}
_INT, _INTS, _FLOAT = OpSchema.AttrType.INT, OpSchema.AttrType.INTS, OpSchema.AttrType.FLOAT

_ATTENTION = {"num_heads": 0, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}
_WINDOW = {"auto_pad": "NOTSET"} | dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), _INTS)
_QUANTIZED = "X:Q X_scale:T ?X_zero_point:Q Y_scale:T ?Y_zero_point:Q"
_TWO_QUANTIZED = "A:Q A_scale:T ?A_zero_point:Q B:Q B_scale:T ?B_zero_point:Q C_scale:T ?C_zero_point:Q"

EARLY = {"LayerNormalization": 17}  # written into models older than these opsets, in which they became standard

# What these attributes ask for is not implemented, so they are refused unless they have their defaults.
_PACKED_ATTENTION = {"do_rotary": 0, "past_present_share_buffer": 0}
ONLY_DEFAULTS: dict[str, dict[str, Any]] = {
    f"{MICROSOFT}.Attention": _PACKED_ATTENTION,
    f"{MICROSOFT}.QAttention": _PACKED_ATTENTION,
    f"{MICROSOFT}.GroupQueryAttention": {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0}
    | {"qk_output": 0, "sliding_window_cache": 0},
    f"{MICROSOFT}.MatMulNBits": {"weight_prepacked": 0},
    f"{MICROSOFT}.RotaryEmbedding": {"is_packed_batching": 0},
}
_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "SimplifiedLayerNormalization": ("X:T scale:V", {"axis": -1, "epsilon": 1e-5, "stash_type": 1}),
    f"{MICROSOFT}.BiasGelu": ("A:T B:T", {}),
    f"{MICROSOFT}.FastGelu": ("X:T ?bias:T", {}),
    f"{MICROSOFT}.SkipLayerNormalization": ("input:T skip:T gamma:T ?beta:T ?bias:T", {"epsilon": 1e-12}),
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": ("input:T skip:T gamma:T ?bias:T", {"epsilon": 1e-12}),
    f"{MICROSOFT}.EmbedLayerNormalization": (
        "input_ids:I ?segment_ids:I word_embedding:T position_embedding:T ?segment_embedding:T gamma:T beta:T ?mask:I"
        " ?position_ids:I",
        {"epsilon": 1e-12, "mask_index_type": 1},
    ),
    f"{MICROSOFT}.MatMulNBits": (
        "A:T B:B scales:T ?zero_points:Z ?g_idx:I ?bias:T",
        {"K": 0, "N": 0, "bits": 4, "block_size": 0, "accuracy_level": 0},
    ),
    f"{MICROSOFT}.RotaryEmbedding": (
        "input:T position_ids:L cos_cache:T sin_cache:T",
        {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0, "scale": 1.0},
    ),
    f"{MICROSOFT}.Attention": (
        "input:T weights:T ?bias:T ?mask_index:I ?past:T ?attention_bias:T",
        _ATTENTION | {"qkv_hidden_sizes": _INTS, "rotary_embedding_dim": 0},
    ),
    f"{MICROSOFT}.MultiHeadAttention": (
        "query:T ?key:T ?value:T ?bias:T ?key_padding_mask:I ?attention_bias:T ?past_key:T ?past_value:T",
        _ATTENTION,
    ),
    f"{MICROSOFT}.GroupQueryAttention": (
        "query:T ?key:T ?value:T ?past_key:T ?past_value:T seqlens_k:I total_sequence_length:I ?cos_cache:T"
        " ?sin_cache:T ?position_ids:L ?attention_bias:T",
        {"num_heads": 0, "kv_num_heads": 0, "scale": 0.0, "softcap": 0.0, "local_window_size": -1, "causal": 1}
        | {"do_rotary": 0, "rotary_interleaved": 0, "smooth_softmax": -1}
        | {"qk_norm_epsilon": 1e-6, "q_norm_epsilon": _FLOAT, "k_norm_epsilon": _FLOAT},
    ),
    f"{MICROSOFT}.Gelu": ("X:T", {}),
    f"{MICROSOFT}.QuickGelu": ("X:T", {"alpha": 1.702}),
    f"{MICROSOFT}.CDist": ("A:T B:T", {"metric": "sqeuclidean"}),
    f"{MICROSOFT}.TransposeMatMul": ("A:T B:T", _PRODUCT),
    f"{MICROSOFT}.FusedMatMul": ("A:T B:T", _PRODUCT | {"transBatchA": 0, "transBatchB": 0}),
    f"{MICROSOFT}.FusedGemm": (
        "A:T B:T ?C:T",
        _PRODUCT | {"beta": 1.0, "activation": ""} | {f"activation_{x}": _FLOAT for x in ("alpha", "beta", "gamma")},
    ),
    f"{MICROSOFT}.FusedConv": (
        "X:T W:T ?B:T ?Z:T",
        _WINDOW | {"group": 1, "activation": "", "activation_params": OpSchema.AttrType.FLOATS},
    ),
    f"{MICROSOFT}.QuantizeLinear": ("x:T y_scale:T ?y_zero_point:W", {"axis": 1}),
    f"{MICROSOFT}.DequantizeLinear": ("x:W x_scale:T ?x_zero_point:W", {"axis": 1}),
    f"{MICROSOFT}.GatherBlockQuantized": (
        "data:G indices:J scales:T ?zero_points:G",
        {"bits": 4, "block_size": 128, "quantize_axis": 1, "gather_axis": 0},
    ),
    f"{MICROSOFT}.DynamicQuantizeMatMul": ("A:T B:R b_scale:T ?b_zero_point:R ?bias:T", {}),
    f"{MICROSOFT}.MatMulIntegerToFloat": ("A:Q B:R a_scale:T b_scale:T ?a_zero_point:Q ?b_zero_point:R ?bias:T", {}),
    f"{MICROSOFT}.DynamicQuantizeLSTM": (
        "X:T W:R R:R ?B:T ?sequence_lens:I ?initial_h:T ?initial_c:T ?P:T W_scale:T W_zero_point:R R_scale:T"
        " R_zero_point:R",
        {"hidden_size": _INT, "direction": "forward", "input_forget": 0, "clip": _FLOAT}
        | {"activations": OpSchema.AttrType.STRINGS}
        | dict.fromkeys(("activation_alpha", "activation_beta"), OpSchema.AttrType.FLOATS),
    ),
    f"{MICROSOFT}.QAttention": (
        "input:Q weight:R bias:T input_scale:T weight_scale:T ?mask_index:I ?input_zero_point:Q ?weight_zero_point:R"
        " ?past:T",
        _ATTENTION,
    ),
    f"{MICROSOFT}.QEmbedLayerNormalization": (
        "input_ids:I ?segment_ids:I words:Q positions:Q ?segments:Q gamma:Q beta:Q ?mask:I word_scale:T"
        " position_scale:T ?segment_scale:T gamma_scale:T beta_scale:T word_zero:Q position_zero:Q ?segment_zero:Q"
        " gamma_zero:Q beta_zero:Q",
        {"epsilon": 1e-12},
    ),
    f"{MICROSOFT}.QGemm": (
        "A:Q a_scale:T a_zero_point:Q B:R b_scale:T b_zero_point:R ?C:I ?y_scale:T ?y_zero_point:S",
        _PRODUCT,
    ),
    f"{MICROSOFT}.QLinearConv": (
        "x:Q x_scale:T x_zero_point:Q w:R w_scale:T w_zero_point:R y_scale:T y_zero_point:S ?B:I",
        _WINDOW | {"group": 1, "channels_last": 0},
    ),
    f"{MICROSOFT}.NhwcMaxPool": ("x:Q", _WINDOW | {"ceil_mode": 0}),
    f"{MICROSOFT}.QLinearAdd": (_TWO_QUANTIZED, {}),
    f"{MICROSOFT}.QLinearMul": (_TWO_QUANTIZED, {}),
    f"{MICROSOFT}.QLinearWhere": (f"condition:C {_TWO_QUANTIZED}", {}),
    f"{MICROSOFT}.QLinearConcat": ("Y_scale:T Y_zero_point:Q *inputs:M", {"axis": 0}),
    f"{MICROSOFT}.QLinearAveragePool": (
        _QUANTIZED,
        _WINDOW | {"ceil_mode": 0, "channels_last": 0, "count_include_pad": 0},
    ),
    f"{MICROSOFT}.QLinearGlobalAveragePool": (_QUANTIZED, {"channels_last": 0}),
    f"{MICROSOFT}.QLinearLeakyRelu": (_QUANTIZED, {"alpha": 0.01}),
    f"{MICROSOFT}.QLinearReduceMean": (_QUANTIZED, {"axes": _INTS, "keepdims": 1}),
    f"{MICROSOFT}.QLinearSigmoid": (_QUANTIZED, {}),
    f"{MICROSOFT}.QLinearSoftmax": (_QUANTIZED, {"axis": -1, "opset": 13}),
}


def extension_schema(operator: str) -> OpSchema | None:
    if operator not in _OPERATORS:
        return None
    text, attributes = _OPERATORS[operator]
    return OpSchema(
        operator,
        MICROSOFT,
        1,
        inputs=list(map(_formal, text.split())),
        type_constraints=[(kind, [f"tensor({name})" for name in names], "") for kind, names in _TYPES.items()],
        attributes=[_attribute(*pair) for pair in (attributes | ONLY_DEFAULTS.get(operator, {})).items()],
    )


def _formal(text: str) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    option = {"?": options.Optional, "*": options.Variadic}.get(text[0], options.Single)
    name, kind = text.lstrip("?*").split(":")
    return OpSchema.FormalParameter(name, kind, param_option=option, is_homogeneous=text[0] != "*")


def _attribute(name: str, value: Any) -> OpSchema.Attribute:
    if isinstance(value, OpSchema.AttrType):
        return OpSchema.Attribute(name, value, required=False)
    return OpSchema.Attribute(name, onnx.helper.make_attribute(name, value))
