"""The one description of a contraction, which rewriting, layout, fusion, scheduling and the search all read.

A contraction is a reduction that uses an operand's elements for several results: an operand ignores an output axis, as
in a matrix product, or slides along one, as in a window. It is recognised by its accesses alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from einfuse._expr.build import unmarked
from einfuse._expr.index import Axis
from einfuse._expr.memo import remembered
from einfuse._expr.scalar import Expr, Op, Read, postorder
from einfuse._tensor.ir import Reducer, Stage, Tensor, indices_of, tensor_of
from einfuse._tensor.patterns import estimate, has_conditions


@dataclass(frozen=True)
class Window:
    """Subscript number `place` of `read` moves with both `axis` and `taps`, so neighbouring results overlap."""

    read: Read
    place: int
    axis: Axis
    taps: tuple[Axis, ...]


@dataclass(frozen=True)
class Roles:
    """A contraction as a matrix product, whose depth is the reduction axes. Axes are given by position.

    Each step multiplies a vector of the `panels`, along `column`, by a scalar of the `streams` for each row. `rows`
    are the other axes that the panels ignore, and `batch` the rest.
    """

    column: int
    rows: tuple[int, ...]
    batch: tuple[int, ...]
    panels: tuple[Read, ...]
    streams: tuple[Read, ...]

    @property
    def has_weights(self) -> bool:
        """Whether the panels can be packed at compile time."""
        return all(map(is_constant, self.panels))


class Contraction:
    """`reads` are those that change along the reduction."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.reads = stage, reduced_reads(stage)
        self.windows = tuple(window for read in self.reads for window in _windows(stage, read))

    @cached_property
    def columns(self) -> tuple[Axis, ...]:
        """Where a register tile can be a vector: some operand ignores the axis, and none slides along it."""
        sliding, count = {window.axis for window in self.windows}, len(self.reads)
        moved = {axis: sum(axis in read.vars for read in self.reads) for axis in self.stage.axes}
        return tuple(axis for axis in self.stage.axes if axis not in sliding and 0 < moved[axis] < count)

    @cached_property
    def factors(self) -> tuple[Expr, ...]:
        """The two sides of the term, if this is a sum of products; else none."""
        term = unmarked(self.stage.body)
        is_product = self.stage.reducer is Reducer.SUM and isinstance(term, Op) and term.name == "mul"
        return term.args if is_product else ()

    @cached_property
    def channels(self) -> tuple[Axis, ...]:
        """The reduction axes that are not the taps of a window."""
        taps = {tap for window in self.windows for tap in window.taps}
        return tuple(axis for axis in self.stage.reduce_axes if axis not in taps)

    @cached_property
    def operands(self) -> tuple[Read, ...]:
        """The factors in the types in which they are stored, if both are just read and perhaps widened; else none."""
        reads = tuple(read for read in map(unwidened, self.factors) if isinstance(read, Read))
        return reads if len(reads) == 2 else ()

    def slides(self, read: Read) -> bool:
        return any(window.read is read for window in self.windows)

    def roles(self, column: int) -> Roles | None:
        """With this axis as the vector; None unless a register tile would have enough reuse to repay packing."""
        axes = self.stage.axes
        panels = tuple(read for read in self.reads if axes[column] in read.vars)
        streams = tuple(read for read in self.reads if read not in panels)
        others = [axis for axis in range(len(axes)) if axis != column]
        rows = tuple(axis for axis in others if all(axes[axis] not in read.vars for read in panels))
        roles = Roles(column, rows, tuple(axis for axis in others if axis not in rows), panels, streams)
        is_reused = roles.has_weights or prod(max(estimate(axes[axis].extent), 1) for axis in rows) > 1
        return roles if panels and streams and is_reused else None


@remembered
def contraction_of(tensor: Tensor) -> Contraction | None:
    if not isinstance(tensor, Stage) or tensor.reducer is None:
        return None
    found = Contraction(tensor)
    return found if found.windows or found.columns else None


def columns_of(tensor: Tensor) -> tuple[Axis, ...]:
    return found.columns if (found := contraction_of(tensor)) else ()


@remembered
def product_of(stage: Stage) -> Roles | None:
    """The roles of a kernel's stage, whose layout has put the column last."""
    return found.roles(stage.rank - 1) if (found := contraction_of(stage)) else None


def epilogue_of(reduction: Tensor, readers: Sequence[Tensor], in_order: bool = True) -> Stage | None:
    """The element-wise stage that alone reads a reduction, each result once, and so can share its register tile.

    Unless `in_order`, its axes may be in another order, which layout has yet to settle.
    """
    if not isinstance(reduction, Stage) or reduction.reducer is None or len(readers) != 1:
        return None
    (reader,) = readers
    if not isinstance(reader, Stage) or reader.reducer or reader.size is not reduction.size:
        return None
    if not in_order:
        return reader
    reads = [read.indices for read in reader.reads if read.source.name == reduction.name]
    is_direct = reader.shape == reduction.shape and reads == [indices_of(reader.axes)]
    return reader if is_direct and reader.rank and not has_conditions(reader.body) else None


def dots_of(stage: Stage) -> list[Op]:
    """The dot products of words that a sum's term adds up, if that is all it does."""
    term, dots = unmarked(stage.body), list[Expr]()
    while isinstance(term, Op) and term.name == "add":
        term, dots = term.args[0], [term.args[1], *dots]
    found = [x for x in (term, *dots) if isinstance(x, Op) and x.name.startswith("dot_")]
    return found if len(found) > len(dots) and stage.reducer is Reducer.SUM else []


def block_dots_of(stage: Stage) -> tuple[Op, ...]:
    """The integer dot products in each term of a float sum, as in a product of operands quantised by blocks."""
    return _integer_dots(stage.body) if stage.reducer is Reducer.SUM and stage.dtype.is_float else ()


@remembered
def _integer_dots(term: Expr) -> tuple[Op, ...]:
    return tuple(x for x in postorder([term]) if isinstance(x, Op) and x.name.startswith("dot_") and x.dtype.is_integer)


def reduced_reads(stage: Stage) -> list[Read]:
    """The reads that change along the reduction."""
    return [read for read in stage.reads if not read.vars.isdisjoint(stage.reduce_axes)]


def is_constant(read: Read) -> bool:
    """Whether its elements can be rearranged at compile time."""
    return tensor_of(read).constant and not any(index.lookups for index in read.indices)


def unwidened(value: Expr) -> Expr:
    """What a value is cast from, if that is a narrower number of its own kind."""
    if isinstance(value, Op) and value.name == "cast":
        (narrow,) = value.args
        alike = narrow.dtype.is_half if value.dtype.is_float else narrow.dtype.is_integer
        if alike and narrow.dtype.bits < value.dtype.bits == 32:
            return narrow
    return value


def _windows(stage: Stage, read: Read) -> list[Window]:
    found = []
    for place, index in enumerate(read.indices):
        if len(index.vars) < 2:
            continue
        strides = {
            axis: abs(estimate(x)) for axis in stage.all_axes if axis in index.vars and (x := index.stride(axis))
        }
        taps = tuple(axis for axis in stage.reduce_axes if axis in strides)
        reach = sum(strides[tap] * (estimate(tap.extent) - 1) for tap in taps)
        found += [Window(read, place, axis, taps) for axis in stage.axes if strides.get(axis, reach + 1) <= reach]
    return found
