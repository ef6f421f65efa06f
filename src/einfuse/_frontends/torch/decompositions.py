"""The operators that PyTorch rewrites in terms of others while it traces: all that it can, but for ours."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.nn.functional import gelu, layer_norm, linear, relu

from einfuse._frontends.torch.importer import converter_for

_BEYOND_CORE = """
_native_batch_norm_legit _native_batch_norm_legit_functional
_batch_norm_with_update_functional _batch_norm_no_update native_batch_norm
_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d
upsample_nearest1d upsample_nearest2d upsample_nearest3d
linalg_vector_norm dist addmv narrow_copy permute_copy view_copy unbind_copy
"""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averaged: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fast path of `nn.MultiheadAttention`. Any mark in the mask hides a key; type 1 has a row for each sample."""
    q, k, v = (
        linear(x, weight, bias).unflatten(2, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    result = linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, query.new_empty(0) if not need_weights else weights.mean(1) if averaged else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *args: Any, **masking: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (uses_gelu, norms_first, epsilon), norms, dense = args[:4], args[4:7], args[7:11], args[11:15]
    masking |= dict(zip(("mask", "mask_type"), args[15:], strict=False))

    def attend(h: Tensor) -> Tensor:
        return _attention(h, h, h, width, heads, *projections, **masking, need_weights=False)[0]  # type: ignore[misc]

    def feed_forward(h: Tensor) -> Tensor:
        return linear((gelu if uses_gelu else relu)(linear(h, *dense[:2])), *dense[2:])

    for block, (scale, shift) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = functools.partial(layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=epsilon)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    further[torch.ops.aten._native_multi_head_attention.default] = _attention
    further[torch.ops.aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    table = _core_aten_decompositions_post_autograd() | further
    return {target: function for target, function in table.items() if converter_for(target) is None}
