"""What an export is on each system: its objects, its shared library, and the C compilers that can link that."""

import os
import platform
import shlex
from typing import NamedTuple

from einfuse._base.errors import InputError, UnsupportedError
from einfuse._target.cpu import Target
from einfuse._target.systems import HOST


class System(NamedTuple):
    """`{}` stands for the architecture in `triple` and `cross_compiler`, and for the export's name in the others."""

    name: str
    triple: str
    library: str
    options: tuple[str, ...]
    cross_compiler: str | None

    def triple_for(self, target: Target) -> str:
        if self.name == "windows" and not target.is_x86:
            raise UnsupportedError("an export for Windows must be for x86-64")
        return self.triple.format("arm64" if self.name == "macos" and not target.is_x86 else _architecture(target))

    def linkers(self, target: Target) -> list[list[str]]:
        """A C compiler drives the linker, since it knows where the C library is."""
        if chosen := shlex.split(os.environ.get("CC", ""), posix=HOST != "windows"):
            return [chosen]
        is_native = self.name == HOST and target.is_x86 == (platform.machine().lower() in ("x86_64", "amd64"))
        crossing = [[self.cross_compiler.format(_architecture(target))]] if self.cross_compiler else []
        return [["cc"], ["gcc"], ["clang"]] * is_native + crossing


_ELF_OPTIONS = "-shared", "-Wl,--no-undefined", "-Wl,-soname,lib{}.so", "-lm", "-pthread"
_SYSTEMS = (
    System("linux", "{}-unknown-linux-gnu", "lib{}.so", _ELF_OPTIONS, "{}-linux-gnu-gcc"),
    System("macos", "{}-apple-macosx11.0", "lib{}.dylib", ("-dynamiclib", "-install_name", "@rpath/lib{}.dylib"), None),
    System("windows", "{}-pc-windows-gnu", "{}.dll", ("-shared",), "{}-w64-mingw32-gcc"),
)


def _architecture(target: Target) -> str:
    return target.triple.partition("-")[0]


def system_named(name: str) -> System:
    for system in _SYSTEMS:
        if system.name == name:
            return system
    raise InputError(f"unknown system {name!r}; use one of {', '.join(system.name for system in _SYSTEMS)}")
