"""What each matrix unit does, in plain loop IR. Through these, its schedules run on any processor."""

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import TRUE, apply
from einfuse._expr.index import ZERO, Axis, Index, as_index
from einfuse._expr.scalar import Expr
from einfuse._loops.ir import (
    Buffer,
    Dot,
    For,
    Lane,
    Load,
    Shuffle,
    Space,
    Statement,
    TileClear,
    TileMove,
    TileStatement,
    Word,
    Write,
)
from einfuse._target.units import vector_unit

_SIDE = 16
_TILES = [Buffer(f"tile{number}", DType.INT32, as_index(_SIDE * _SIDE), Space.STACK) for number in range(8)]
_ROW, _WORD, _LANE = Axis("tile row", as_index(_SIDE)), Axis("tile word", as_index(_SIDE)), Lane(_SIDE, _SIDE)


def defined_dot(dot: Dot) -> Expr:
    (a, b, total), unit = dot.args, dot.unit
    if unit.rows > 1:
        quad = Lane(4, 4)
        for word in (0, 1):
            rows, columns = (word, word, 2 + word, 2 + word), (word, 2 + word, word, 2 + word)
            total = Dot(Shuffle(a, a, rows, quad), Shuffle(b, b, columns, quad), total, vector_unit((), unit.dot))
        return total
    for place in range(unit.group):
        x, y = (_field(word, dtype, place) for word, dtype in zip((a, b), unit.operands, strict=True))
        total = apply("fma", x, y, total) if total.dtype.is_float else apply("add", total, apply("mul", x, y))
    return total


def defined_pack_products(a: Expr, b: Expr) -> Expr:
    products = [apply("mul", _field(a, DType.UINT8, n), _field(b, DType.INT8, n)) for n in range(4)]
    low, high = (
        apply("min", apply("max", apply("add", *products[n : n + 2]), -(1 << 15)), (1 << 15) - 1) for n in (0, 2)
    )
    return apply("or", apply("and", low, 0xFFFF), apply("shl", high, 16))


def _field(word: Expr, dtype: DType, place: int) -> Expr:
    if dtype is DType.BFLOAT16:
        return build.bitcast(apply("and", word, -(1 << 16)) if place else apply("shl", word, 16), DType.FLOAT32)
    field = apply("shr", apply("shl", word, 32 - dtype.bits * (place + 1)), 32 - dtype.bits)
    return field if dtype.is_signed else apply("and", field, (1 << dtype.bits) - 1)


def defined_on_tiles(statement: TileStatement) -> Statement:
    """As the instructions do, a move touches all of every row."""
    if isinstance(statement, TileClear):
        return _each(_ROW, Write(_row(statement.tile, _ROW.index), build.const(0, DType.INT32)))
    if isinstance(statement, TileMove):
        buffer, own = statement.place.buffer, _row(statement.tile, _ROW.index)
        address = statement.place.indices[0] + _ROW.index * statement.stride + _LANE.index * (4 // buffer.dtype.bytes)
        memory = Word(buffer, address, TRUE, _LANE, False)
        return _each(_ROW, Write(memory, own) if statement.stores else Write(own, memory))
    # The instruction sums its own terms first, which rounds far less than adding each to the total.
    unit, total = statement.unit, _row(statement.total, _ROW.index)
    terms = Load(Buffer("terms", unit.total, as_index(_SIDE), Space.REGISTER), _LANE.index, TRUE, _LANE, True)
    a = Load(_TILES[statement.a], _ROW.index * _SIDE + _WORD.index, TRUE, None, False)
    step = Write(terms, Dot(a, _row(statement.b, _WORD.index), terms, vector_unit((), unit.dot)))
    added = build.bitcast(apply("add", build.bitcast(total, unit.total), terms), DType.INT32)
    return _each(_ROW, Write(terms, build.const(0, unit.total)), _each(_WORD, step), Write(total, added))


def _row(tile: int, row: Index) -> Load:
    return Load(_TILES[tile], row * _SIDE + _LANE.index, TRUE, _LANE, False)


def _each(axis: Axis, *body: Statement) -> For:
    return For(axis, ZERO, axis.extent, list(body))
