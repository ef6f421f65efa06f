"""Writes the files of an export."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._base.files import replacing
from einfuse._expr.index import Var
from einfuse._expr.memo import compiling
from einfuse._host.export import c_text
from einfuse._host.export.objects import object_file
from einfuse._host.ir import HostProgram
from einfuse._target.cpu import Target


class Exported(NamedTuple):
    """`lacking` names the linkers of which none was found, if the shared library is therefore not among the files."""

    files: list[Path]
    lacking: list[str]


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"the name of an export must be a letter and then letters, digits or _, not {name!r}")


def file_names(name: str) -> list[str]:
    return [f"{name}.o", f"{name}.h", f"{name}.weights", "example.c", f"lib{name}.so"]


def export(folder: Path, name: str, plan: HostProgram, weights: Array, usual: Mapping[Var, int]) -> Exported:
    check_name(name)
    if not isinstance(plan.target, Target):
        raise UnsupportedError("only a model compiled for a CPU can be exported")
    with compiling():
        code = object_file(name, plan, plan.target, weights)
    (*names, library), linkers = file_names(name), _linkers(plan.target)
    header, example = c_text.header(name, plan, usual).encode(), c_text.example(name).encode()
    contents: dict[str, bytes | memoryview] = dict(zip(names, [code, header, weights.data, example], strict=True))
    linker = next((command for command in linkers if shutil.which(command[0])), None)
    if linker:
        contents[library] = _shared_library(linker, code, library)
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, content in contents.items():
        with replacing(folder / file_name) as file:
            file.write(content)
    if not linker:
        (folder / library).unlink(missing_ok=True)  # an earlier export's would not match
    return Exported([folder / file_name for file_name in contents], [] if linker else [x[0] for x in linkers])


def _linkers(target: Target) -> list[list[str]]:
    """A C compiler drives the linker, since it knows where the C library is."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        return [chosen]
    machine = target.triple.partition("-")[0]
    return [["cc"], ["gcc"], ["clang"]] * (machine == platform.machine()) + [[f"{machine}-linux-gnu-gcc"]]


def _shared_library(linker: list[str], code: bytes, library: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "model.o"), Path(scratch, library)
        source.write_bytes(code)
        options = ["-shared", "-Wl,--no-undefined", f"-Wl,-soname,{library}", "-o", str(result)]
        done = subprocess.run([*linker, *options, source, "-lm", "-pthread"], capture_output=True, errors="replace")
        if done.returncode:
            raise UnsupportedError(f"{linker[0]} cannot link the shared library; CC names another:\n{done.stderr}")
        return result.read_bytes()
