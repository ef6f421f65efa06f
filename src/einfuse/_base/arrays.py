"""Arrays of other libraries, as NumPy's."""

import sys
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array, DType


def shared_array(value: Any) -> Array:
    """The memory of a DLPack array. NumPy has no bfloat16, so PyTorch's passes as int16."""
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.requires_grad:
            raise BufferError("it requires a gradient, which would be lost; detach it")
        value = value.resolve_conj().resolve_neg()  # DLPack would drop these pending operations
        if value.dtype == torch.bfloat16:
            return np.from_dlpack(value.view(torch.int16)).view(DType.BFLOAT16.numpy)
    return np.from_dlpack(value)
