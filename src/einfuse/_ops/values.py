"""Finds out, while a program is built, what the small tensors that decide shapes and axes hold."""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import Index, as_index, ceil_div, maximum, minimum
from einfuse._expr.scalar import Const, Expr, IndexValue, NonNeg, Op, When, postorder, reads_in
from einfuse._ops import scalars
from einfuse._ops.broadcast import elementwise
from einfuse._ops.builder import Builder, is_positive
from einfuse._tensor.elements import Elements
from einfuse._tensor.ir import Constant, Input, Stage, Tensor, ancestors, tensor_of

_Ratio = tuple[Index, int]  # a numerator, and a positive denominator
_LARGEST_DENOMINATOR = 1 << 10
_LONGEST_SHAPE = 64
_MOST_ELEMENTS = 1 << 16


class DependsOnData(UnsupportedError):
    """A value that must be known before the run comes from these inputs."""

    def __init__(self, inputs: list[str]) -> None:
        source = f"the values of {', '.join(map(repr, inputs))}" if inputs else "a value that is found during the run"
        super().__init__(f"{source} must be known when compiling")
        self.inputs = inputs


class Values:
    """Evaluates tensors that depend on constants and sizes alone, and has the run measure the extents that do not."""

    def __init__(self, g: Builder) -> None:
        self._g, self._elements = g, Elements(self._is_opaque)

    def _is_opaque(self, stage: Stage) -> bool:
        """Arithmetic on data is followed only through short vectors, of which some entries may be known."""
        return (stage.reducer is not None or stage.size.hi > _LONGEST_SHAPE) and self._g.depends_on_data(stage)

    def expressions(self, tensor: Tensor) -> list[Expr]:
        """Every element in row-major order. One that reads nothing depends on sizes alone."""
        extents = [self.number(extent) for extent in tensor.shape]
        if max(math.prod(extents), *extents, 0) > _MOST_ELEMENTS:
            raise UnsupportedError(f"a tensor of shape {extents} is too large to decide shapes or axes")
        positions = itertools.product(*(map(as_index, range(extent)) for extent in extents))
        found = [self._elements.at(tensor, position) for position in positions]
        if any(element.sources for element in found) and (array := self._g.constant(tensor)) is not None:
            return [build.const(value, tensor.dtype) for value in array.flat]
        return found

    def elements(self, tensor: Tensor) -> list[Expr]:
        """Every element, as an expression in the sizes."""
        found = self.expressions(tensor)
        for element in found:
            if element.sources:
                raise self._unknown(element)
        return found

    def indices(self, tensor: Tensor) -> list[Index]:
        """The elements as indices; floats are truncated."""
        return list(self._g.resolve(self.index(element) for element in self.elements(tensor)))

    def known(self, value: Expr) -> Index | None:
        """`index`, or None if it takes a run to find the value."""
        try:
            return None if value.sources else self._g.resolve([self.index(value)])[0]
        except UnsupportedError:
            return None

    def count(self, value: Expr) -> Index:
        """`max(value, 0)`, which may depend on data."""
        return maximum(self.known(value) or self._g.measure(value), 0)

    def extent(self, value: Expr) -> Index:
        """A value that must not be negative, and may depend on data."""
        if (index := self.known(value)) is not None:
            return index
        value = build.cast(value, DType.INT64)
        self._g.insist(build.apply("le", 0, value), "an extent that comes from the data is negative")
        return self._g.measure(value)

    def extent_or(self, value: Expr, rest: Expr) -> Index:
        """Like `extent`, but -1 stands for `rest`."""
        if (index := self.known(value)) is not None and (index.value is not None or index.lo >= 0):
            return self.extent(rest) if index.value == -1 else index
        value = build.cast(value, DType.INT64)
        return self.extent(build.select(build.apply("eq", value, -1), rest, value))

    def reshaped(self, size: Index, entries: Sequence[Expr]) -> list[Index]:
        """A new shape for `size` elements. If any entry comes from data, the run decides which one is -1."""
        known = list(map(self.known, entries))
        if None not in known:
            return [index for index in known if index is not None]
        product = functools.reduce(functools.partial(build.apply, "mul"), entries)
        rest = build.apply("div", build.index_value(size), build.apply("abs", product))
        return [index or self.extent_or(entry, rest) for index, entry in zip(known, entries, strict=True)]

    def offset(self, value: Expr) -> Index:
        """A value of either sign that may depend on data."""
        value = build.cast(value, DType.INT64)
        return self.known(value) or self._g.measure(value) - self._g.measure(build.apply("neg", value))

    def number(self, index: Index) -> int:
        (index,) = self._g.resolve([index])
        if index.value is None:
            raise self._unknown(build.index_value(index))
        return index.value

    def array(self, tensor: Tensor) -> Array:
        if isinstance(tensor, Constant):
            return tensor.array
        values = []
        for element in self.elements(tensor):
            if not isinstance(element, Const):
                raise self._unknown(element)
            values.append(element.value)
        return np.array(values, tensor.dtype.numpy).reshape([self.number(extent) for extent in tensor.shape])

    def _unknown(self, value: Expr) -> UnsupportedError:
        roots = [tensor_of(read) for read in reads_in(value)]
        roots += [measure.tensor for measure in self._g.measures if measure.size in value.vars]
        if any(map(self._g.depends_on_data, roots)):
            return DependsOnData(sorted({x.name for x in ancestors(roots) if isinstance(x, Input)}))
        return _needs_pinning(value.index if isinstance(value, IndexValue) else value)

    def index(self, root: Expr) -> Index:
        """Exporters do arithmetic on sizes in int32 and in floats too. Where that is exact, it is an index."""
        found: dict[Expr, _Ratio] = {}
        for node in postorder([root], lambda node: node.args):
            ratio = _exactly(node, [found[arg] for arg in node.args])
            if ratio is None:
                if isinstance(node, Const) and node is root and math.isfinite(node.value):
                    return as_index(int(node.value))
                raise _needs_pinning(root)
            found[node] = ratio
            if node.dtype not in (DType.INT64, DType.BOOL) and ratio[0].value is None:
                low, high = _exact_range(node.dtype)
                for room in (ratio[0] - low, high - ratio[0]):
                    self._g.require(room, f"a size of {{}} is beyond the exact range of {node.dtype}", ratio[0])
        return _truncated(*found[root])


def uniform(tensor: Tensor) -> Const | None:
    """The value of a constant whose elements are all the same."""
    if not isinstance(tensor, Constant) or not tensor.array.size:
        return None
    bits = tensor.array.view(f"u{tensor.dtype.bytes}")
    return build.const(tensor.array.flat[0], tensor.dtype) if (bits == bits.flat[0]).all() else None


def power(g: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    """An exponent that is the same everywhere is taken as a number, which most often makes the power a product."""
    same = uniform(exponent)
    return elementwise(g, "pow", lambda x, y: scalars.power(x, same or y), base, exponent)


def single(tensor: Tensor, what: str) -> Tensor:
    if tensor.size.value != 1:
        raise ProgramError(f"{what} must hold one element, but its shape is {list(tensor.shape)}")
    return tensor


def _needs_pinning(value: object) -> UnsupportedError:
    return UnsupportedError(f"{value} must be a number when compiling; pin the shapes that it depends on")


def _exact_range(dtype: DType) -> tuple[int, int]:
    if dtype.is_float:
        limit = 1 << dtype.precision
        return -limit, limit
    return int(dtype.lowest), min(int(dtype.highest), int(DType.INT64.highest))


def _truncated(a: Index, b: Index | int) -> Index:
    return a if b == 1 else maximum(a, 0) // b - maximum(-a, 0) // b


def _exactly(node: Expr, args: list[_Ratio]) -> _Ratio | None:
    """One node as a fraction, given its operands as fractions. Truth is 1 and falsehood 0."""
    match node:
        case Const() if math.isfinite(node.value) and Fraction(node.value).denominator <= _LARGEST_DENOMINATOR:
            return as_index(Fraction(node.value).numerator), Fraction(node.value).denominator
        case IndexValue() if not node.index.lookups:
            return node.index, 1
        case NonNeg() if not node.index.lookups:
            return is_positive(node.index + 1), 1
        case When() | Op():
            return _operation(node.name if isinstance(node, Op) else "select", args, node.dtype)
    return None


def _operation(name: str, args: list[_Ratio], dtype: DType) -> _Ratio | None:
    common = math.lcm(*(denominator for _, denominator in args))
    if common & (common - 1) and name not in ("cast", "floor", "ceil"):
        return None  # A quotient like n / 3 is inexact: its integer part is right, but not what is computed from it.
    *_, a, b = [numerator * (common // denominator) for numerator, denominator in [args[0], *args]]
    match name:
        case "cast" if dtype is not DType.BOOL:
            return args[0] if dtype.is_float else (_truncated(*args[0]), 1)
        case "add" | "sub":
            return (a + b if name == "add" else a - b), common
        case "neg":
            return -a, common
        case "mul":
            return args[0][0] * args[1][0], args[0][1] * args[1][1]
        case "div" if b.lo > 0 and not dtype.is_float:
            return _truncated(a, b), 1
        case "div" if b.value is not None and b.value > 0:
            return a, b.value
        case "min" | "max":
            return (minimum if name == "min" else maximum)(a, b), common
        case "floor" | "ceil":
            return (a // common if name == "floor" else ceil_div(a, common)), 1
        case "select":
            return b + (a - b) * args[0][0], common
        case "lt" | "le":
            return is_positive(b - a + (name == "le")), 1
        case "eq":
            return 1 - is_positive(maximum(a - b, b - a)), 1
        case "and" | "or" | "not" if dtype is DType.BOOL:
            return {"and": minimum(a, b), "or": maximum(a, b), "not": 1 - a}[name], 1
    return None
