"""Writes the files of an export."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._base.files import replacing
from einfuse._expr.index import Var
from einfuse._expr.memo import compiling
from einfuse._host.export import c_text
from einfuse._host.export.objects import object_file
from einfuse._host.export.systems import system_named
from einfuse._host.fleet import merit
from einfuse._host.ir import HostProgram
from einfuse._target.host import processor_for
from einfuse._target.systems import HOST


class Exported(NamedTuple):
    """`lacking` names the linkers of which none was found, if the shared library is therefore not among the files."""

    files: list[Path]
    lacking: list[str]


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"the name of an export must be a letter and then letters, digits or _, not {name!r}")


def file_names(name: str, system: str = HOST) -> list[str]:
    return [f"{name}.o", f"{name}.h", f"{name}.weights", "example.c", system_named(system).library.format(name)]


def export(
    folder: Path,
    name: str,
    programs: Sequence[HostProgram],
    weights: Array,
    usual: Mapping[Var, int],
    system: str = HOST,
) -> Exported:
    check_name(name)
    if any(program.target.is_device for program in programs):
        raise UnsupportedError("only a model compiled for a CPU can be exported")
    programs = sorted(programs, key=lambda program: merit(program.target))[::-1]
    if len({program.target.architecture for program in programs}) > 1:
        raise InputError("a C library is for one architecture; export the targets of each by themselves")
    host = system_named(system)
    with compiling():
        code = object_file(name, programs, host, weights)
    (*names, library), linkers = file_names(name, system), host.linkers(processor_for(programs[0].target))
    header, example = c_text.header(name, programs[0], usual).encode(), c_text.example(name).encode()
    contents: dict[str, bytes | memoryview] = dict(zip(names, [code, header, weights.data, example], strict=True))
    linker = next((command for command in linkers if shutil.which(command[0])), None)
    if linker:
        contents[library] = _shared_library(linker, [option.format(name) for option in host.options], code, library)
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, content in contents.items():
        with replacing(folder / file_name) as file:
            file.write(content)
    if not linker:
        (folder / library).unlink(missing_ok=True)  # an earlier export's would not match
    return Exported([folder / file_name for file_name in contents], [] if linker else [x[0] for x in linkers] or ["CC"])


def _shared_library(linker: list[str], options: list[str], code: bytes, library: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "model.o"), Path(scratch, library)
        source.write_bytes(code)
        done = subprocess.run([*linker, source, *options, "-o", result], capture_output=True, errors="replace")
        if done.returncode:
            raise UnsupportedError(f"{linker[0]} cannot link the shared library; CC names another:\n{done.stderr}")
        return result.read_bytes()
