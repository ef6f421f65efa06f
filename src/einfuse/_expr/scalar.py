"""Typed scalar expressions. Nodes are immutable and interned; make them with the functions of `_expr.build`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np

from einfuse._base.dtypes import DType, Number
from einfuse._expr.index import Atom, Index, Var
from einfuse._expr.memo import intern, interned

_NONE: frozenset[Any] = frozenset()
_NOTHING: tuple[Any, ...] = ()


class Source(Protocol):
    """What a `Read` reads: a tensor in the tensor IR, a buffer in the loop IR. Compared by identity."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> DType: ...


class Expr:
    """A value of type `dtype`, computed from the values `args` and the integers `indices`."""

    __slots__ = ("__weakref__", "_children", "_digest", "_fields", "args", "dtype", "indices", "sources", "vars")

    _fields: tuple[Any, ...]
    _children: tuple[Expr, ...]
    _digest: int
    dtype: DType
    args: tuple[Expr, ...]
    indices: tuple[Index, ...]
    vars: frozenset[Var]
    sources: frozenset[Source]

    def __new__(cls, *fields: Any) -> Self:
        entry = interned.get(key := (cls, *fields))
        found: Self | None = entry() if entry else None
        if found is None:
            found = object.__new__(cls)
            found._fields = fields
            found.args = found.indices = _NOTHING
            found.sources = variables = _NONE
            found._define(*fields)
            below, sources = found.args, found.sources
            for index in found.indices:
                variables = variables | index.vars if variables else index.vars
                if index.lookups:
                    below += tuple([atom.value for atom in index.atoms() if isinstance(atom, Lookup)])
            for child in below:
                if not child.vars <= variables:
                    variables = variables | child.vars if variables else child.vars
                if not child.sources <= sources:
                    sources = sources | child.sources if sources else child.sources
            found._children, found.vars, found.sources = below, variables, sources
            intern(key, found)
        return found

    def _define(self, *fields: Any) -> None:
        """Set the node's fields."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._fields

    def children(self) -> Sequence[Expr]:
        """`args`, and the values that `indices` look up."""
        return self._children

    @property
    def label(self) -> str:
        """Tells it from other nodes with the same children."""
        return type(self).__name__.lower()

    @property
    def digest(self) -> int:
        """The same in every process, which lets indices that hold lookups be ordered."""
        for node in postorder([self], lambda node: () if hasattr(node, "_digest") else node._children):
            if not hasattr(node, "_digest"):
                digest = zlib.crc32(node.label.encode())
                for index in node.indices:
                    digest = hash((digest, index.lo, index.hi, index.offset))
                for child in node._children:
                    digest = hash((digest, child._digest))
                node._digest = digest
        return self._digest

    def with_args(self, args: Sequence[Expr]) -> Expr:
        """A node whose first fields are its `args`, with others."""
        return type(self)(*args, *self._fields[len(args) :])

    def spell(self, args: Sequence[str]) -> str:
        """This node as text, given the text of its `args`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        """Long subexpressions that are used more than once are named with `:=`, so the text is never exponential."""
        nodes = list(postorder([self], lambda node: node.args))
        uses: dict[Expr, int] = {}
        for node in nodes:
            for arg in node.args:
                uses[arg] = uses.get(arg, 0) + 1
        text: dict[Expr, str] = {}
        named: list[str] = []
        for node in nodes:
            text[node] = node.spell([text[arg] for arg in node.args])
            if uses.get(node, 0) > 1 and node.args:
                named.append(f"t{len(named)} := {text[node]}")
                text[node] = f"t{len(named) - 1}"
        return ", ".join([*named, text[self]])


class Const(Expr):
    """`Const(bits, dtype)`: keyed by its bytes, since 0.0 equals -0.0 and NaN differs from itself."""

    __slots__ = ("bits", "value")
    bits: bytes
    value: Number

    def _define(self, *fields: Any) -> None:
        self.bits, self.dtype = fields
        self.value = np.frombuffer(self.bits, self.dtype.numpy).item()

    @property
    def label(self) -> str:
        return self.bits.hex()

    def spell(self, args: Sequence[str]) -> str:
        plain = self.dtype in (DType.FLOAT32, DType.INT64, DType.BOOL)
        return str(self.dtype.numpy.type(self.value)) if plain else f"{self.dtype}({self.value})"


class IndexValue(Expr):
    """`IndexValue(index)`: an index as an int64."""

    __slots__ = ("index",)
    index: Index

    def _define(self, *fields: Any) -> None:
        self.indices, self.dtype, self.index = fields, DType.INT64, fields[0]

    @property
    def label(self) -> str:
        return "index"

    def spell(self, args: Sequence[str]) -> str:
        return f"({self.index})"


class NonNeg(Expr):
    """`NonNeg(index)`: whether `index >= 0`. Every comparison of indices takes this form."""

    __slots__ = ("index",)
    index: Index

    def _define(self, *fields: Any) -> None:
        self.indices, self.dtype, self.index = fields, DType.BOOL, fields[0]

    def spell(self, args: Sequence[str]) -> str:
        return f"({self.index} >= 0)"


class Read(Expr):
    """`Read(source, indices)`: one element."""

    __slots__ = ("source",)
    source: Source

    def _define(self, *fields: Any) -> None:
        self.source, self.indices = fields
        self.dtype, self.sources = self.source.dtype, frozenset([self.source])

    @property
    def label(self) -> str:
        return self.source.name

    def spell(self, args: Sequence[str]) -> str:
        return f"{self.source.name}[{', '.join(map(str, self.indices))}]"


_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


class Op(Expr):
    """`Op(name, args, dtype)`: one of `OPERATORS`, `cast`, `bitcast`, `select`, `word`, or a marker.

    It evaluates all `args`.
    """

    __slots__ = ("name",)
    name: str

    def _define(self, *fields: Any) -> None:
        self.name, self.args, self.dtype = fields

    @property
    def label(self) -> str:
        return self.name

    def spell(self, args: Sequence[str]) -> str:
        if self.name in _INFIX:
            return f"({args[0]} {_INFIX[self.name]} {args[1]})"
        name = {"cast": str(self.dtype), "bitcast": f"as_{self.dtype}"}.get(self.name, self.name)
        return f"{name}({', '.join(args)})"


class When(Expr):
    """`When(condition, then, otherwise)`: only the chosen side is evaluated, so the condition can guard its reads."""

    __slots__ = ()

    def _define(self, *fields: Any) -> None:
        self.args, self.dtype = fields, fields[1].dtype

    def spell(self, args: Sequence[str]) -> str:
        return f"({args[1]} if {args[0]} else {args[2]})"


class Lookup(Atom):
    """`Lookup(value, extent)`: an int64 from data, used as an index. Outside `range(extent)` it fails the run."""

    __slots__ = ("extent", "value")
    value: Expr
    extent: Index

    def _define(self, *fields: Any) -> None:
        self.value, self.extent = fields
        self.lo, self.hi, self.level = 0, max(self.extent.hi - 1, 0), self.extent.level + 1
        self.key = f"data{self.value.digest}<{self.extent.key}"
        self.vars, self.lookups = self.value.vars | self.extent.vars, frozenset([self])

    def __repr__(self) -> str:
        """A chain of lookups, as in a search, would take exponential text."""
        inner = sum(any(index.lookups for index in node.indices) for node in postorder([self.value]))
        return f"checked({self.value if inner < 4 else '...'}, {self.extent})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.value, self.extent)


def postorder(
    roots: Iterable[Expr], children: Callable[[Expr], Sequence[Expr]] | None = None, skip: Container[Expr] = ()
) -> Iterator[Expr]:
    """Each node under `roots` once, after its children, leaving out what lies under `skip`. Does not recurse."""
    seen: set[Expr] = set()
    stack, rest = list[tuple[Expr, Iterator[Expr]]](), iter(roots)
    while True:
        for node in rest:
            if node not in seen and node not in skip:
                seen.add(node)
                if below := children(node) if children else node._children:
                    stack.append((node, rest))
                    rest = iter(below)
                    break
                yield node
        else:
            if not stack:
                return
            node, rest = stack.pop()
            yield node


def reads_in(expr: Expr) -> list[Read]:
    """The distinct reads of `expr` in order of evaluation, those inside subscripts included."""
    return [node for node in postorder([expr]) if type(node) is Read]
