"""Where in the author's code an operator was applied."""

import dis
import functools
import linecache
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

from einfuse._base.origins import Origin

_LIBRARIES = ("einfuse", "numpy")
_NAMING = ("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST")


class Place(NamedTuple):
    """`name` is the variable that the statement assigns, or else the function that it is in."""

    name: str
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def origin(self) -> Origin:
        return Origin(f"{self.name} ({os.path.basename(self.file)}:{self.line})", self.name, self.text)


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


_boundary: ContextVar[tuple[FrameType, Place] | None] = ContextVar("boundary", default=None)


def place_of(function: object) -> Place:
    code = getattr(function, "__code__", None)
    name = getattr(function, "__name__", "function").strip("<>")
    return Place(name, code.co_filename, code.co_firstlineno) if code else Place(name, "?", 0)


def call_at(place: Place, function: Callable[[], Any]) -> Any:
    """What einfuse does itself in the call belongs to `place`, not to whoever happened to call einfuse."""
    token = _boundary.set((sys._getframe(), place))
    try:
        return function()
    finally:
        _boundary.reset(token)


def current_place() -> Place:
    frame, boundary = sys._getframe(1), _boundary.get()
    while is_library(frame.f_globals.get("__name__")) and frame.f_back is not None:
        if boundary and frame is boundary[0]:
            return boundary[1]
        frame = frame.f_back
    code = frame.f_code
    name = next((name for offset, name in _statement_ends(code) if offset >= frame.f_lasti), None)
    return Place(name or code.co_name.strip("<>"), code.co_filename, frame.f_lineno)


@functools.lru_cache(256)
def _statement_ends(code: CodeType) -> list[tuple[int, str | None]]:
    """The offset of each instruction that uses up a value, and the variable that it stores to, if any."""
    ends: list[tuple[int, str | None]] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _NAMING:
            names = instruction.argval
            ends.append((instruction.offset, names if isinstance(names, str) else names[0]))
        elif instruction.opname.startswith(("STORE_", "RETURN_", "POP_TOP", "YIELD_", "LIST_APPEND")):
            ends.append((instruction.offset, instruction.argval if instruction.opname == "STORE_ATTR" else None))
    return ends
