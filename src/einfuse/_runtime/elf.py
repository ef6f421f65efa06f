"""Links relocatable ELF objects for x86-64 or AArch64 into one image of code and constants.

LLVM's own loaders need memory that is first written and then executed, which a hardened process is refused. An image
is plain bytes, so each system can map it in whatever way it allows.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from einfuse._base.errors import CompilerError

_HEADER, _SECTION = struct.Struct("<18xH20xQ12xHH"), struct.Struct("<IIQ8xQQIIQ8x")
_SYMBOL, _RELOCATION = struct.Struct("<IBxHQ8x"), struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4
_ALLOCATED, _UNDEFINED, _LOCAL = 2, 0, 0
_X86_64, _AARCH64 = 62, 183

# A stub jumps to the address that follows it, which also serves as the symbol's entry in the global offset table.
_JUMPS = {_X86_64: bytes.fromhex("ff2502000000cccc"), _AARCH64: bytes.fromhex("5000005800021fd6")}
_STUB_BYTES, _ENTRY = 16, 8

# The types of relocation, from each processor's ABI.
_ABSOLUTE = {1, 257}  # R_X86_64_64, R_AARCH64_ABS64
_RELATIVE = {2, 4, 9, 41, 42, 261}  # R_X86_64_PC32, PLT32, GOTPCREL, GOTPCRELX, REX_GOTPCRELX; R_AARCH64_PREL32
_BRANCH = {282, 283}  # JUMP26, CALL26
_PAGE = {275, 311}  # ADR_PREL_PG_HI21, ADR_GOT_PAGE
_SCALES = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}  # ADD and LDST8 to LDST128 _LO12_NC; LD64_GOT
_THROUGH_TABLE, _CALLS = {9, 41, 42, 311, 312}, {4, *_BRANCH}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Fixup(NamedTuple):
    """`target` is a place in the image, or the name of a symbol that another object or the system defines."""

    place: int
    kind: int
    target: int | str
    addend: int


class Image:
    """`symbols` has the offset of each global definition."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        self.symbols: dict[str, int] = {}
        self._bytes, self._fixups, self._machine = bytearray(), list[_Fixup](), _X86_64
        for binary in objects:
            self._add(binary)
        indirect = (x.target for x in self._fixups if x.kind in _THROUGH_TABLE or self._is_far_call(x))
        self._stubs = {target: self._append(bytes(_STUB_BYTES), _STUB_BYTES) for target in dict.fromkeys(indirect)}

    def __len__(self) -> int:
        return len(self._bytes)

    def _is_far_call(self, fixup: _Fixup) -> bool:
        return fixup.kind in _CALLS and isinstance(fixup.target, str) and fixup.target not in self.symbols

    def _append(self, data: bytes, alignment: int) -> int:
        self._bytes += bytes(-len(self._bytes) % max(alignment, 1)) + data
        return len(self._bytes) - len(data)

    def _add(self, binary: bytes) -> None:
        self._machine, table, count, names = _HEADER.unpack_from(binary)
        sections = list(map(_Section._make, _SECTION.iter_unpack(binary[table : table + count * _SECTION.size])))

        def content(section: _Section) -> bytes:
            return binary[section.offset : section.offset + section.size]

        def text(strings: int, start: int) -> str:
            start += sections[strings].offset
            return binary[start : binary.index(0, start)].decode()

        starts = {}
        for number, section in enumerate(sections):
            if section.flags & _ALLOCATED and (name := text(names, section.name)) != ".eh_frame":
                if section.kind != _PROGBITS or not name.startswith((".text", ".rodata", ".data.rel.ro")):
                    raise CompilerError(f"cannot load the compiled code: it has a section {name}")
                starts[number] = self._append(content(section), section.alignment)

        def targets(section: _Section) -> Iterator[int | str]:
            for name, info, home, value in _SYMBOL.iter_unpack(content(section)):
                if home in starts and info >> 4 != _LOCAL:
                    self.symbols[text(section.link, name)] = starts[home] + value
                yield text(section.link, name) if home == _UNDEFINED else starts.get(home, 0) + value

        symbols = [target for section in sections if section.kind == _SYMTAB for target in targets(section)]
        self._fixups += [
            _Fixup(starts[section.info] + offset, kind, symbols[symbol], addend)
            for section in sections
            if section.kind == _RELA and section.info in starts
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content(section))
        ]

    def placed(self, base: int, find: Callable[[str], int]) -> bytearray:
        """The bytes that belong at the address `base`. `find` gives the address of a symbol that no object defines."""

        def address(target: int | str) -> int:
            offset = self.symbols.get(target, target) if isinstance(target, str) else target
            return find(offset) if isinstance(offset, str) else base + offset

        image = self._bytes.copy()
        for target, stub in self._stubs.items():
            struct.pack_into("<8sQ", image, stub, _JUMPS[self._machine], address(target))
        for fixup in self._fixups:
            if fixup.kind in _THROUGH_TABLE or self._is_far_call(fixup):
                value = base + self._stubs[fixup.target] + _ENTRY * (fixup.kind in _THROUGH_TABLE)
            else:
                value = address(fixup.target)
            _patch(image, fixup, value + fixup.addend, base + fixup.place)
        return image


def _patch(image: bytearray, fixup: _Fixup, value: int, here: int) -> None:
    if fixup.kind in _ABSOLUTE:
        return struct.pack_into("<Q", image, fixup.place, value)
    if fixup.kind in _RELATIVE:
        return struct.pack_into("<i", image, fixup.place, value - here)
    if fixup.kind in _BRANCH:
        field = _signed((value - here) >> 2, 26)
    elif fixup.kind in _PAGE:
        pages = _signed((value >> 12) - (here >> 12), 21)
        field = (pages & 3) << 29 | pages >> 2 << 5
    elif fixup.kind in _SCALES:
        field = (value & 0xFFF) >> _SCALES[fixup.kind] << 10
    else:
        raise CompilerError(f"cannot load the compiled code: it has a relocation of type {fixup.kind}")
    return struct.pack_into("<I", image, fixup.place, struct.unpack_from("<I", image, fixup.place)[0] | field)


def _signed(value: int, bits: int) -> int:
    if not -1 << bits - 1 <= value < 1 << bits - 1:
        raise CompilerError("cannot load the compiled code: it is too long for its branches")
    return value & (1 << bits) - 1
