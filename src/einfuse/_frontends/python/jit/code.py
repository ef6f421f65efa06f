"""What a function's code refers to, and whose code it is."""

import dis
import functools
import re
import sys
import sysconfig
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import NamedTuple

from einfuse._frontends.python.places import is_library

_INSTALLED = (sysconfig.get_path("stdlib"), "<frozen")


class Names(NamedTuple):
    """`rebinds` says that it assigns a variable outside itself, and `stores` that it assigns an attribute."""

    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    rebinds: bool
    stores: bool
    passed: frozenset[str]  # the variables of closures that it uses other than to call them


@functools.lru_cache(1024)
def names_in(code: CodeType) -> Names:
    """Those of the functions that it defines are included."""
    instructions, pending = list[dis.Instruction](), [code]
    passed, constants = set[str](), list[object]()
    while pending:
        instructions += dis.get_instructions(part := pending.pop())
        passed |= _uses(part)[1]
        constants += part.co_consts
        pending += [constant for constant in part.co_consts if isinstance(constant, CodeType)]

    def named(*suffixes: str) -> frozenset[str]:
        return frozenset(x.argval for x in instructions if x.opname.endswith(suffixes))

    rebinds = named("STORE_GLOBAL", "DELETE_GLOBAL") or named("STORE_DEREF", "DELETE_DEREF") & set(code.co_freevars)
    attributes = named("_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    variables, stores = named("_GLOBAL", "LOAD_NAME"), bool(named("STORE_ATTR"))
    if "hasattr" in variables or "format" in attributes or named("MATCH_CLASS"):  # these name attributes in text
        attributes |= set(re.findall(r"[^\W\d]\w*", str([x for x in constants if isinstance(x, str | tuple)])))
    return Names(variables, attributes, named("IMPORT_NAME"), bool(rebinds), stores, frozenset(passed))


def is_loading_a_callee(frame: FrameType) -> bool:
    """True of `float` in `float(x)`, and false of it in `x.astype(float)`."""
    return frame.f_lasti in _uses(frame.f_code)[0]


@functools.lru_cache(1024)
def _uses(code: CodeType) -> tuple[set[int], set[str]]:
    """The offsets of the loads that are called, and the variables of closures that are used as values.

    A call starts at the same place in the source as the last name that was loaded there.
    """
    loads, called = dict[object, dis.Instruction](), set[int]()
    for x in dis.get_instructions(code):
        start = x.positions and (x.positions.lineno, x.positions.col_offset)
        if x.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            loads[start] = x
        elif x.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") and start in loads:
            called.add(loads.pop(start).offset)
    return called, {x.argval for x in loads.values() if x.opname == "LOAD_DEREF"}


def is_authors(value: FunctionType | ModuleType | type, package: str) -> bool:
    """Whether it is of the traced function's `package`, or else of no installed one."""
    if isinstance(value, FunctionType):
        module, file = value.__globals__.get("__name__"), value.__code__.co_filename
    else:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        file = getattr(sys.modules.get(module), "__file__", None) or ""
    top = str(module).partition(".")[0]
    if is_library(top):
        return False
    is_installed = file.startswith(_INSTALLED) or "-packages" in file or (not file and top in sys.stdlib_module_names)
    return top == package or not is_installed
