"""Statements over flat buffers, with explicit vectors, masks and tails.

A value is a vector if it depends on a `Lane`; scalars are broadcast where they meet vectors. An access is one element,
a contiguous vector or a gather, according to how its address depends on the lane. Expressions hold no `When`, so all
their operands are evaluated: what must not happen is masked.

On a GPU every thread runs the whole body, and values are scalars. A `For` over a `Lane` is expanded, and an access in
it that names the lane is one aligned vector. No `If` encloses a `Barrier`, an `Exchange` or a `WarpProduct`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from einfuse._base.dtypes import DType
from einfuse._expr.build import TRUE
from einfuse._expr.index import ZERO, Axis, Index, Size, as_index
from einfuse._expr.scalar import Const, Expr, postorder
from einfuse._target.units import Unit

# A launch runs its tasks in this range.
FIRST_TASK, END_TASK = Axis("first_task", as_index(1 << 62)), Axis("end_task", as_index(1 << 62))


class Lane(Axis):
    """`Lane(width, active)`: the position in a vector of `width` elements, of which the first `active` matter."""

    __slots__ = ("active", "width")
    width: int
    active: int

    def _define(self, *fields: Any) -> None:
        self.width, self.active = fields
        super()._define(f"lane{self.width}", as_index(self.active))

    @property
    def whole(self) -> Lane:
        """The same vector, with every lane active."""
        return self if self.active == self.width else Lane(self.width, self.width)


class Space(enum.StrEnum):
    MEMORY = "memory"  # passed to the launch
    SCRATCH = "scratch"  # in the thread's own scratch area
    STACK = "stack"  # small enough to end up in registers
    REGISTER = "register"  # variables at fixed addresses; each lives to the end of the body that first sets it
    SHARED = "shared"  # among the threads of a block


@dataclass(frozen=True, eq=False)
class Buffer:
    """`size` elements, followed by `spare` bytes that may be read. `offset` is in bytes from the start of scratch."""

    name: str
    dtype: DType
    size: Index
    space: Space
    spare: int = 0
    offset: Index = ZERO


class Load(Expr):
    """`Load(buffer, address, mask, lane, whole)`. Lanes that are masked or inactive hold anything.

    `lane` is None for a scalar. If `whole`, inactive lanes may be read too.
    """

    __slots__ = ("buffer", "lane", "whole")
    buffer: Buffer
    lane: Lane | None
    whole: bool

    def _define(self, *fields: Any) -> None:
        self.buffer, address, mask, self.lane, self.whole = fields
        self.dtype, self.sources = self.buffer.dtype, frozenset([self.buffer])
        self.indices, self.args = (address,), (mask,)

    def spell(self, args: Sequence[str]) -> str:
        return f"{self.buffer.name}[{self.indices[0]}{'' if self.args[0] is TRUE else ' if ' + args[0]}]"


class Word(Load):
    """A `Load` of the four bytes that start at an element, as one int32. The words of a vector follow one another."""

    __slots__ = ()

    def _define(self, *fields: Any) -> None:
        super()._define(*fields)
        self.dtype = DType.INT32

    def spell(self, args: Sequence[str]) -> str:
        return f"word({super().spell(args)})"


class Shuffle(Expr):
    """`Shuffle(a, b, picks, lane)`: the elements at `picks` of `a` followed by `b`. A single pick gives a scalar."""

    __slots__ = ("picks",)
    picks: tuple[int, ...]

    def _define(self, *fields: Any) -> None:
        a, b, self.picks, lane = fields
        self.args, self.dtype, self.indices = (a, b), a.dtype, (lane.index,)

    def spell(self, args: Sequence[str]) -> str:
        return f"shuffle({args[0]}, {args[1]}, {list(self.picks)})"


class Checked(Expr):
    """`Checked(value, extent, mask)`: the value, or 0 where masked. Outside `range(extent)`, the launch fails."""

    __slots__ = ()

    def _define(self, *fields: Any) -> None:
        value, extent, mask = fields
        self.args, self.indices, self.dtype = (value, mask), (extent,), DType.INT64

    def spell(self, args: Sequence[str]) -> str:
        return args[0]


class Rarely(Expr):
    """`Rarely(condition, rare, usual)`: a choice whose slow first side is computed only if some lane takes it."""

    __slots__ = ()

    def _define(self, *fields: Any) -> None:
        self.args, self.dtype = fields, fields[1].dtype

    def spell(self, args: Sequence[str]) -> str:
        return f"({args[1]} if rarely({args[0]}) else {args[2]})"


class Dot(Expr):
    """`Dot(a, b, total, unit)`: `total` plus the product of words that one instruction of the unit takes.

    For a unit of two rows, the four lanes of `a` are two rows of two words, those of `b` two columns of two words, and
    those of `total` two rows of two columns.
    """

    __slots__ = ("unit",)
    unit: Unit

    def _define(self, *fields: Any) -> None:
        self.args, self.unit, self.dtype = fields[:3], fields[3], fields[2].dtype

    def spell(self, args: Sequence[str]) -> str:
        return f"({args[2]} + {self.unit}({args[0]}, {args[1]}))"


class Exchange(Expr):
    """`Exchange(value, distance)`: the value in the thread of this warp whose number differs by these bits."""

    __slots__ = ("distance",)
    distance: int

    def _define(self, *fields: Any) -> None:
        value, self.distance = fields
        self.args, self.dtype = (value,), value.dtype

    def spell(self, args: Sequence[str]) -> str:
        return f"exchange({args[0]}, {self.distance})"


PAIR = Lane(2, 2)


@dataclass(frozen=True)
class Write:
    """Store `value` where `place` would load from."""

    place: Load
    value: Expr


@dataclass(frozen=True)
class Together:
    """Writes that do not depend on each other. Their instructions are interleaved, to hide one another's latency."""

    body: list[Write]


@dataclass(frozen=True)
class Fetch:
    """Start bringing an address into the second-level cache. It may be out of range."""

    buffer: Buffer
    address: Index


@dataclass(frozen=True)
class For:
    var: Axis
    start: Index
    stop: Index
    body: list[Statement]
    unroll: bool = False


@dataclass(frozen=True)
class If:
    condition: Expr
    body: list[Statement]


@dataclass(frozen=True)
class Barrier:
    """The threads of a block wait for each other, and then see each other's writes."""


@dataclass(frozen=True)
class WarpProduct:
    """A warp adds a product of 16 x 16 by 16 x 8 halves to its accumulators. Each operand is two values, along `PAIR`.

    With `g, t = divmod(thread, 4)` and `k = 2 * t + PAIR`, a thread gives `a[g, k], a[g + 8, k], a[g, k + 8],
    a[g + 8, k + 8]` and `b[k, g], b[k + 8, g]`. It holds the columns `2 * t` and `2 * t + 1` of rows `g` and `g + 8`.
    """

    accumulators: tuple[Load, ...]
    a: tuple[Expr, ...]
    b: tuple[Expr, ...]


@dataclass(frozen=True)
class TileClear:
    """Zero a tile register. There are eight, each of 16 rows of 16 words."""

    tile: int


@dataclass(frozen=True)
class TileMove:
    """Load a whole tile register, or store it. Its first row starts at `place`, and rows are `stride` elements apart.

    One that `streams` is not read again soon.
    """

    tile: int
    place: Load
    stride: Index
    stores: bool = False
    streams: bool = False


@dataclass(frozen=True)
class TileProduct:
    """`total[i, j] += dot(a[i, k], b[k, j])` over all `k`, for three tile registers."""

    total: int
    a: int
    b: int
    unit: Unit


@dataclass(frozen=True)
class Flushing:
    """In `body`, subnormal operands and results count as zero. Everywhere else they follow IEEE 754."""

    body: list[Statement]


class Deferred:
    """What one pass of lowering leaves for the next. A `Function` holds none."""


TileStatement = TileClear | TileMove | TileProduct
Statement = Write | Together | Fetch | For | If | Flushing | TileStatement | Barrier | WarpProduct | Deferred


def guarded(condition: Expr, body: Callable[[], list[Statement]]) -> list[Statement]:
    """`body` under the condition. It is not made if that never holds."""
    if isinstance(condition, Const):
        return body() if condition.value else []
    statements = body()
    return [If(condition, statements)] if statements else []


@dataclass(frozen=True)
class Function:
    """One launch. Its `tasks` are independent; it is given `buffers`, then `sizes`, then a range of them to run.

    On a GPU a task is a block. Its number gives the values of `grid`, and a thread's those of `threads`, with the first
    of each changing fastest.
    """

    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    body: list[Statement]
    tasks: Index
    scratch_bytes: Index
    grid: tuple[Axis, ...] = ()
    threads: tuple[Axis, ...] = ()

    @property
    def block_size(self) -> int:
        return math.prod(axis.extent.hi for axis in self.threads)

    @cached_property
    def nodes(self) -> list[Expr]:
        """Every expression in it."""
        return list(postorder(part for line in walk(self.body) for part in parts_of(line) if isinstance(part, Expr)))

    def declared(self, space: Space) -> list[Buffer]:
        return list({x.buffer: None for x in self.nodes if isinstance(x, Load) and x.buffer.space is space})

    def __repr__(self) -> str:
        arguments = ", ".join([*(buffer.name for buffer in self.buffers), *map(str, self.sizes)])
        return "\n".join([f"launch({arguments}) with {self.tasks} tasks:", *_lines(self.body, 1)])


_NESTING = (For, If, Together, Flushing)


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones included."""
    waiting = list(reversed(body))
    while waiting:
        yield (statement := waiting.pop())
        if isinstance(statement, _NESTING):
            waiting += reversed(statement.body)


def parts_of(statement: Statement) -> Iterator[Expr | Index]:
    match statement:
        case Write(place, value):
            yield from (place, value)
        case Fetch(_, address):
            yield address
        case For(_, start, stop):
            yield from (start, stop)
        case If(condition):
            yield condition
        case TileMove(_, place, stride):
            yield from (place, stride)
        case WarpProduct(accumulators, a, b):
            yield from (*accumulators, *a, *b)


def _lines(body: Sequence[Statement], depth: int) -> Iterator[str]:
    for statement in body:
        match statement:
            case Write(place, value):
                text = f"{place} = {value}"
            case Together():
                text = "together:"
            case Fetch(buffer, address):
                text = f"prefetch {buffer.name}[{address}]"
            case For(var, start, stop):
                text = f"for {var} in range({start}, {stop}):"
            case If(condition):
                text = f"if {condition}:"
            case Flushing():
                text = "with subnormals flushed:"
            case TileClear(tile):
                text = f"tile{tile} = 0"
            case TileMove(tile, place, stride, stores):
                sides = f"tile{tile}", f"rows({place}, {stride})"
                text = " = ".join(sides[::-1] if stores else sides)
            case TileProduct(total, a, b, unit):
                text = f"tile{total} += {unit}(tile{a}, tile{b})"
            case Barrier():
                text = "barrier"
            case WarpProduct(accumulators, a, b):
                text = f"{list(accumulators)} += {list(a)} @ {list(b)}"
        yield "  " * depth + text
        if isinstance(statement, _NESTING):
            yield from _lines(statement.body, depth + 1)
