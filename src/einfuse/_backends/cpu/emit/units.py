"""The instructions of the matrix units. A new unit needs its entry in `_target/units.py`, and its spelling here."""

from einfuse._backends.cpu.emit.text import Text, Value, constant, type_name
from einfuse._base.dtypes import DType
from einfuse._target.cpu import Target
from einfuse._target.units import AVX512_BF16, PMADDWD, Accumulators, Unit

# `{}` stands for the bits of a vector.
_INTRINSICS = {
    "avx-vnni": "x86.avx512.vpdpbusd.{}",
    "avx512-vnni": "x86.avx512.vpdpbusd.{}",
    "avx512-bf16": "x86.avx512bf16.dpbf16ps.{}",
    "amx-int8": "x86.tdpbusd",
    "amx-bf16": "x86.tdpbf16ps",
    "sdot": "aarch64.neon.sdot.v4i32.v16i8",
    "smmla": "aarch64.neon.smmla.v4i32.v16i8",
    "bfdot": "aarch64.neon.bfdot.v4f32.v8bf16",
    "bfmmla": "aarch64.neon.bfmmla",
}
_PMADDWD = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "x86.ssse3.pmadd.ub.sw.128", 8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
# Palette 1, with each of the eight tiles 64 bytes by 16 rows.
_TILE_CONFIGURATION = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]


class Units:
    """`features` are those that the instructions so far have needed."""

    def __init__(self, text: Text, target: Target) -> None:
        self.text, self.present, self.features = text, set(target.features), set[str]()
        self.widest = 16 if "avx512f" in self.present else 8 if "avx2" in self.present else 4
        self.lacks_its_tiles = any(x.accumulators is Accumulators.TILES and not self.has(x) for x in target.units)

    def has(self, unit: Unit, width: int = 4) -> bool:
        return self.present.issuperset(unit.features) and 4 <= width <= self.widest

    def dot(self, unit: Unit, a: Value, b: Value, total: Value) -> Value:
        """None saturates: the operands of pairs come from 8 bits."""
        text, dtype = self.text, unit.operands[0]
        a, b, total = text.alike(a, b, total)
        element = "bfloat" if dtype is DType.BFLOAT16 else f"i{dtype.bits}"
        narrow = [_as(text, word, element, total.width * unit.group) for word in (a, b)]
        if unit == PMADDWD:
            products = text.call(total.type, f"llvm.{_PMADDWD[total.width]}", *narrow)
            return text.binary("add", total, text.pure(products, "i32", total.width, *narrow))
        self.features.update(unit.features)
        call = text.call(total.type, f"llvm.{_INTRINSICS[unit.name].format(32 * total.width)}", total, *narrow)
        return text.pure(call, total.element, total.width, total, *narrow)

    def pack_products(self, a: Value, b: Value) -> Value | None:
        text, width = self.text, max(a.width, b.width)
        if not self.has(PMADDWD, width):
            return None
        narrow = [_as(text, word, "i8", 4 * width) for word in text.alike(a, b)]
        call = text.call(type_name("i16", 2 * width), f"llvm.{_PMADDUBSW[width]}", *narrow)
        return _as(text, text.pure(call, "i16", 2 * width, *narrow), "i32", width)

    def rounded_to_bfloat16(self, single: Value) -> Value | None:
        if not self.has(AVX512_BF16) or single.width < 8:
            return None
        self.features.update(AVX512_BF16.features)
        text, width = self.text, single.width
        call = text.call(type_name("bfloat", width), f"llvm.x86.avx512bf16.cvtneps2bf16.{32 * width}", single)
        return _as(text, text.pure(call, "bfloat", width, single), "i16", width)

    def tile_instruction(self, name: str, *operands: int | Value) -> None:
        """Numbers are those of tiles."""
        self.features.add("amx-tile")
        values = [constant(operand, "i8") if isinstance(operand, int) else operand for operand in operands]
        self.text.line(self.text.call("void", f"llvm.{name}", *values))

    def tile_product(self, unit: Unit, total: int, a: int, b: int) -> None:
        self.features.update(unit.features)
        self.tile_instruction(_INTRINSICS[unit.name], total, a, b)

    def entry_and_exit(self) -> tuple[list[str], list[str]]:
        """Each call configures the tiles, since another library may have used the thread in between."""
        if "amx-tile" not in self.features:
            return [], []
        data = "".join(f"\\{byte:02X}" for byte in _TILE_CONFIGURATION)
        self.text.declarations.add(f'@tiles = private constant [64 x i8] c"{data}", align 64')
        call = self.text.call
        return [call("void", "llvm.x86.ldtilecfg", Value("@tiles", "ptr"))], [call("void", "llvm.x86.tilerelease")]


def unpack_int8(text: Text, word: Value) -> Value:
    narrow = _as(text, text.convert("trunc", word, "i16"), "i8", 2 * word.width)
    return _as(text, text.convert("sext", narrow, "i16"), "i32", word.width)


def pack_sums(text: Text, a: Value, b: Value) -> Value:
    a, b = text.alike(a, b)
    return _as(text, text.binary("add", *(_as(text, word, "i16", 2 * a.width) for word in (a, b))), "i32", a.width)


def _as(text: Text, value: Value, element: str, width: int) -> Value:
    return text.pure(f"bitcast {value} to {type_name(element, width)}", element, width, value)
