"""The operators that PyTorch rewrites in terms of others while it traces: all that it can, but for ours."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from einfuse._frontends.torch.importer import converter_for

_BEYOND_CORE = """
_native_batch_norm_legit _native_batch_norm_legit_functional
_batch_norm_with_update_functional _batch_norm_no_update native_batch_norm
_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d
upsample_nearest1d upsample_nearest2d upsample_nearest3d
linalg_vector_norm dist addmv narrow_copy permute_copy view_copy unbind_copy
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    table = _core_aten_decompositions_post_autograd() | further
    return {target: function for target, function in table.items() if converter_for(target) is None}
