"""What no machine could hold or finish is refused where a front end makes it, so the error can name the place."""

import math

from einfuse._base.errors import ProgramError
from einfuse._base.limits import MOST_AXES, MOST_STEPS
from einfuse._expr.index import LARGEST_SIZE
from einfuse._tensor.ir import Stage, Tensor


def check_limits(tensor: Tensor) -> None:
    """Symbolic sizes count as 1 here, and are checked at the call. So do empty axes, since the others have strides."""
    if tensor.rank > MOST_AXES:
        raise ProgramError(f"a tensor would have {tensor.rank} axes, and the most is {MOST_AXES}")
    elements = math.prod(max(extent.lo, 1) for extent in tensor.shape)
    if elements > LARGEST_SIZE:
        raise ProgramError(f"a tensor of shape {list(tensor.shape)} is too large: the most is 2^47 elements")
    over = [axis.extent for axis in tensor.reduce_axes] if isinstance(tensor, Stage) else []
    if elements * math.prod(max(extent.lo, 1) for extent in over) > MOST_STEPS:
        raise ProgramError(f"a reduction over {over} into {list(tensor.shape)} is too large: the most is 2^60 terms")
