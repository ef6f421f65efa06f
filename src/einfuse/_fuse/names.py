"""A distinct identifier for each tensor of a program, as near as can be to what its author called it."""

import re
from collections import Counter
from collections.abc import Sequence

from einfuse._base.origins import Origin
from einfuse._tensor.ir import Input, Stage, Tensor

_RESERVED = re.compile(r"([ik]\d+[oi]*|[sp]\d+|size\d+)(_.*)?|for|parallel|unroll|vectorize|vthread|local|shared")


def names_for(tensors: Sequence[Tensor]) -> dict[Tensor, str]:
    """Of the tensors that one statement makes, the last has its variable's name. None is a word that steps use."""
    names, counts, taken = dict[Tensor, str](), Counter[str](), set[str]()
    for tensor in [
        *(x for x in tensors if isinstance(x, Input)),
        *(x for x in tensors[::-1] if not isinstance(x, Input)),
    ]:
        origin = tensor.origins[-1] if isinstance(tensor, Stage) else tensor.name
        name = _identifier(origin.variable if isinstance(origin, Origin) else tensor.name)
        if name in taken and name != (own := _identifier(tensor.name)) and tensor.name is not origin:
            name = f"{name}_{own}"
        stem = name
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem] + 1}"
        taken.add(names.setdefault(tensor, name))
    return names


def _identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d|$)", "_", name)
    return "_" + name if _RESERVED.fullmatch(name) else name
