"""How stages are traced back to what their author wrote."""

import re
from collections.abc import Mapping
from typing import Self

_KERNEL_NAME = re.compile(r"(?<![\w.])[sp]\d+(?![^\W_])")


class Origin(str):
    """The label of a source node, for one that has a line of `text`, and gives its value the name `variable`."""

    variable: str
    text: str

    def __new__(cls, label: str, variable: str = "", text: str = "") -> Self:
        origin = super().__new__(cls, label)
        origin.variable, origin.text = variable, text
        return origin


def source_lines(origins: tuple[str, ...]) -> dict[str, str]:
    return {origin: origin.text for origin in origins if isinstance(origin, Origin) and origin.text}


def with_names(text: str, names: Mapping[str, str]) -> str:
    """Text about a kernel, which calls its stages `s0`, `s1` and its buffers `p0`, `p1`, in the author's names."""
    return _KERNEL_NAME.sub(lambda found: names.get(found[0], found[0]), text)
