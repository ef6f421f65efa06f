"""The one driver for rewriting expressions: memoised, and recursive only through conditions and subscripts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from einfuse._expr import build
from einfuse._expr.index import Atom, Binary, Index, Var
from einfuse._expr.memo import remembered
from einfuse._expr.scalar import Const, Expr, IndexValue, Lookup, NonNeg, Op, Read, Source, When, postorder

ReadRule = Callable[[Source, tuple[Index, ...]], Expr]


def _eager_children(node: Expr) -> Sequence[Expr]:
    """The sides of a choice wait for its condition, which may rule one out."""
    if type(node) is Op:
        return node.args[:1] if node.name == "select" and not node.args[0].sources else node.args
    return node.args[:1] if type(node) is When else node.args


@remembered
def evaluation_order(root: Expr) -> list[Expr]:
    """The nodes that a `Mapper` is sure to visit, for one that maps the same expression many times."""
    return list(postorder([root], _eager_children))


class Mapper:
    """Rebuilds expressions with variables replaced by `values`, and reads by what `read` returns for them.

    `known` gives replacements for whole nodes. Subclasses override the methods for the nodes that they change.
    """

    def __init__(
        self, values: Mapping[Any, Index], read: ReadRule = Read, known: Mapping[Expr, Expr] | None = None
    ) -> None:
        self.values, self._read = values, read
        self._exprs = dict(known or {})
        self._atoms: dict[Atom, Index] = {}

    def expr(self, root: Expr) -> Expr:
        done = self._exprs
        if root not in done:
            for node in postorder([root], _eager_children, done):
                if node not in done:
                    done[node] = self._node(node)
        return done[root]

    def index(self, index: Index) -> Index:
        if not index.lookups and index.vars.isdisjoint(self.values):
            return index
        return index.map_atoms(self._atom)

    def read(self, node: Read) -> Expr:
        return self._read(node.source, tuple([self.index(index) for index in node.indices]))

    def op(self, node: Op, args: list[Expr]) -> Expr:
        return node if tuple(args) == node.args else build.rebuild(node, args)

    def when(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        """`condition` is already mapped and is not constant; the sides are not mapped yet."""
        return build.when(condition, self.expr(then), self.expr(otherwise))

    def lookup(self, atom: Lookup) -> Index:
        return build.lookup(self.expr(atom.value), self.index(atom.extent))

    def _atom(self, atom: Atom) -> Index:
        if atom not in self._atoms:
            if isinstance(atom, Var):
                self._atoms[atom] = self.values.get(atom, atom.index)
            elif isinstance(atom, Binary):
                self._atoms[atom] = atom.build(self.index(atom.a), self.index(atom.b))
            else:
                assert isinstance(atom, Lookup)
                self._atoms[atom] = self.lookup(atom)
        return self._atoms[atom]

    def _node(self, node: Expr) -> Expr:
        if type(node) is Op and node.name != "select":  # the common kinds first, since `match` is slow
            return self.op(node, [*map(self._exprs.__getitem__, node.args)])
        if type(node) is Read:
            return self.read(node)
        if type(node) is Const:
            return node
        match node:
            case IndexValue():
                return build.index_value(self.index(node.index))
            case NonNeg():
                return build.nonneg(self.index(node.index))
            case When() | Op():
                condition, then, otherwise = self._exprs[node.args[0]], *node.args[1:]
                if isinstance(condition, Const):
                    return self.expr(then if condition.value else otherwise)
                if isinstance(node, Op):
                    return self.op(node, [condition, self.expr(then), self.expr(otherwise)])
                return self.when(condition, then, otherwise)
        return node.with_args([self._exprs[arg] for arg in node.args])
