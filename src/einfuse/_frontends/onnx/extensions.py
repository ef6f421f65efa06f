"""The schemas of the operators that ONNX Runtime adds to the standard and that published transformers use.

An input is `name:type`, and optional after `?`. One that is not listed, like an attribute that is not, is refused.
"""

from typing import Any

import onnx
from onnx.defs import OpSchema

MICROSOFT = "com.microsoft"
_FLOATS = ["float", "float16", "bfloat16", "double"]
_TYPES = {"T": _FLOATS, "V": _FLOATS, "I": ["int32"], "L": ["int64"], "B": ["uint8"], "Z": ["uint8", *_FLOATS]}
_ATTENTION = {"num_heads": 0, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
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
        {"K": 0, "N": 0, "bits": 4, "block_size": 0, "accuracy_level": 0, "weight_prepacked": 0},
    ),
    f"{MICROSOFT}.RotaryEmbedding": (
        "input:T position_ids:L cos_cache:T sin_cache:T",
        {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0, "scale": 1.0, "is_packed_batching": 0},
    ),
    f"{MICROSOFT}.Attention": (
        "input:T weights:T ?bias:T ?mask_index:I ?past:T ?attention_bias:T",
        _ATTENTION | {"qkv_hidden_sizes": [0], "do_rotary": 0, "past_present_share_buffer": 0},
    ),
    f"{MICROSOFT}.MultiHeadAttention": (
        "query:T ?key:T ?value:T ?bias:T ?key_padding_mask:I ?attention_bias:T ?past_key:T ?past_value:T",
        _ATTENTION,
    ),
    f"{MICROSOFT}.GroupQueryAttention": (
        "query:T ?key:T ?value:T ?past_key:T ?past_value:T seqlens_k:I total_sequence_length:I ?cos_cache:T"
        " ?sin_cache:T ?position_ids:L ?attention_bias:T",
        {"num_heads": 0, "kv_num_heads": 0, "scale": 0.0, "softcap": 0.0, "local_window_size": -1, "causal": 1}
        | {"do_rotary": 0, "rotary_interleaved": 0, "smooth_softmax": 0, "qk_output": 0},
    ),
}


def extension_schema(operator: str) -> OpSchema | None:
    if operator not in _OPERATORS:
        return None
    text, attributes = _OPERATORS[operator]
    options = OpSchema.FormalParameterOption
    formals = [(x.lstrip("?").split(":"), options.Optional if x[0] == "?" else options.Single) for x in text.split()]
    return OpSchema(
        operator,
        MICROSOFT,
        1,
        inputs=[OpSchema.FormalParameter(name, kind, param_option=option) for (name, kind), option in formals],
        type_constraints=[(kind, [f"tensor({name})" for name in names], "") for kind, names in _TYPES.items()],
        attributes=[OpSchema.Attribute(x, onnx.helper.make_attribute(x, value)) for x, value in attributes.items()],
    )
