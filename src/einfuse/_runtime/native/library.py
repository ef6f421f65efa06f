"""Assembles the native runtime for one system and processor."""

import functools
import typing
from pathlib import Path
from typing import Any

import xxhash

from einfuse._base import limits, machine_code
from einfuse._runtime import systems
from einfuse._runtime.native import arithmetic, context, language, launch, processors, records, tensors
from einfuse._runtime.native.compiler import TranslationUnit

# The names that a generated driver may use.
_FOR_DRIVERS: tuple[Any, ...] = (
    *(arithmetic.plus, arithmetic.times, arithmetic.divide, arithmetic.modulo, arithmetic.least),
    *(tensors.share, tensors.set_scalar, tensors.make_room, tensors.capacity_of, tensors.drop_axes),
    *(tensors.start_stack, tensors.push, launch.launch_plan),
    *(context.begin_trip, context.seeded_key, context.fresh_key),
    *(language.Row, language.load_byte, records.Context, typing.cast),
)
FOR_DRIVERS = {item.__name__: item for item in _FOR_DRIVERS}


@functools.cache
def source_digest() -> str:
    folders = Path(__file__).parent, Path(systems.__file__).parent
    files = [path for folder in folders for path in sorted(folder.glob("*.py"))]
    files += [Path(limits.__file__), Path(machine_code.__file__)]
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in files) + repr(processors.X86).encode())


def baseline(triple: str) -> str:
    """The runtime and the drivers run on any processor of their architecture, if only to say that it is too old."""
    return "x86-64" if triple.startswith("x86_64") else "generic"


def unit_for(triple: str, system: str = "") -> TranslationUnit:
    return TranslationUnit(f'"target-cpu"="{baseline(triple)}"', "win64cc" if system == "windows" else "")


def completed(unit: TranslationUnit, triple: str, system: str) -> str:
    """The text of the unit, with all of the runtime that it needs."""
    instructions = processors.X86 if triple.startswith("x86_64") else processors.AARCH64
    unit.define_callees(vars(systems.system_named(system)) | instructions)
    return str(unit)
