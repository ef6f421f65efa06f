"""Takes values that are not plain tensors through converters that know only those."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import Var
from einfuse._frontends.onnx import kinds
from einfuse._frontends.onnx.kinds import Coded, OptionalValue, SequenceValue, held, like, type_of
from einfuse._frontends.onnx.node import MOVES, Node
from einfuse._ops import sequences
from einfuse._ops.builder import Builder
from einfuse._ops.generators import full
from einfuse._tensor.ir import Tensor

Results = Sequence[Tensor | None]
_INDIFFERENT = MOVES | {"Compress", "Equal", "OneHot", "Pad", "ReverseSequence", "ScatterElements", "ScatterND"}
_INDIFFERENT |= {"Shape", "Size", "TensorScatter", "Trilu", "Where"}


def through_codes(node: Node, convert: Callable[[Node], Results]) -> Results:
    """For an operator that only moves, picks or compares the elements."""
    coded = {node.signature.formal(place)[1]: x for place, x in enumerate(node.inputs) if isinstance(x, Coded)}
    if node.operator not in _INDIFFERENT or node["reduction"] not in (None, "none"):
        raise UnsupportedError(f"it is not supported on a {type_of(next(iter(coded.values())))}")
    results, declared = convert(replace(node, inputs=[x and held(x) for x in node.inputs])), node.signature.outputs
    return [y and like(y, *node.operands) if declared[0] in coded else y for y in results]


@dataclass(frozen=True)
class _Form:
    """What is known of a value, beyond the plain tensors that it is made of."""

    kind: type[Tensor]
    outlines: frozenset[sequences.Outline] | None = None
    is_tensor: bool = False
    code: int = 0
    texts: frozenset[str] = frozenset()

    @staticmethod
    def of(g: Builder, value: Tensor, outer: Container[Var]) -> "_Form":
        """Sizes that were measured in a body mean nothing outside it."""
        if isinstance(value, Coded):
            return _Form(Coded, code=value.code, texts=value.texts)
        if not isinstance(value, kinds.Container):
            return _Form(Tensor)
        if not isinstance(value, SequenceValue | OptionalValue):
            raise UnsupportedError(f"a {value.type} cannot pass through a branch or a loop")
        inner = {size for size in g.equalities.ages if size not in outer}
        outlines = sequences.ragged(g, value.items).outlines
        kept = outlines and frozenset(tuple(n if n and inner.isdisjoint(n.vars) else None for n in x) for x in outlines)
        return _Form(type(value), kept, isinstance(value, OptionalValue) and value.is_tensor)

    def joined(self, other: "_Form") -> "_Form":
        if (self.kind, self.code) != (other.kind, other.code):
            raise ProgramError("a value has different types on different paths")
        return replace(self, outlines=sequences.merged(self.outlines, other.outlines), texts=self.texts | other.texts)

    def value(self, tensors: Iterator[Tensor]) -> Tensor:
        if self.kind in (Tensor, Coded):
            return Coded(next(tensors), self.code, self.texts) if self.code else next(tensors)
        items = sequences.Ragged(next(tensors), next(tensors), self.outlines)
        return (
            SequenceValue(items) if self.kind is SequenceValue else OptionalValue(next(tensors), items, self.is_tensor)
        )


def _flat(g: Builder, values: Sequence[Tensor]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, SequenceValue | OptionalValue):
            items = sequences.ragged(g, value.items)
            tensors += [items.data, items.table]
        if not isinstance(value, SequenceValue):
            tensors.append(value.present if isinstance(value, OptionalValue) else held(value))
    return tensors


def _values(forms: Sequence[_Form], tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Tensors beyond those that the forms describe are plain."""
    rest = filter(None, tensors)
    return [*(form.value(rest) for form in forms), *rest]


def through_branch(g: Builder, node: Node, convert: Callable[[Node], Results]) -> Results:
    outer, sides = set(g.equalities.ages), list[tuple[list[Tensor], list[Tensor], list[_Form]]]()

    def run_graph(name: str, arguments: Sequence[Tensor]) -> list[Tensor]:
        values = node.run_graph(name, arguments)
        sides.append((values, _flat(g, values), [_Form.of(g, value, outer) for value in values]))
        return sides[-1][1]

    results = convert(replace(node, run_graph=run_graph))
    values, tensors, forms = sides[-1]
    if list(results) == tensors:  # only that side can be taken
        return values
    return _values(list(map(_Form.joined, forms, sides[-2][2])), results)


class _Widened(Exception):
    """A state may hold more than the body was built for."""


def through_loop(g: Builder, node: Node, convert: Callable[[Node], Results]) -> Results:
    outer, initial = set(g.equalities.ages), [node.input(place) for place in range(2, len(node.inputs))]
    forms, unwrapped = [_Form.of(g, value, outer) for value in initial], set[int]()

    def run_graph(name: str, arguments: Sequence[Tensor]) -> list[Tensor]:
        goes_on, *results = node.run_graph(name, [*arguments[:2], *_values(forms, arguments[2:])])
        if any(isinstance(x, Coded | kinds.Container) for x in results[len(forms) :]):
            raise UnsupportedError("only plain tensors can be stacked")
        before = list(forms)
        for place, (form, value) in enumerate(zip(before, results, strict=False)):
            if form.kind is OptionalValue and not isinstance(value, OptionalValue):
                items = value.items if isinstance(value, SequenceValue) else sequences.Listed(value.dtype, (value,))
                results[place] = OptionalValue(full(g, [], build.TRUE), items, form.is_tensor)
                unwrapped.add(place)
            forms[place] = form.joined(_Form.of(g, results[place], outer))
        if forms != before:
            raise _Widened
        return _flat(g, [goes_on, *results])

    flat = replace(node, inputs=[*node.inputs[:2], *_flat(g, initial)], run_graph=run_graph)
    while True:
        try:
            results = convert(flat)
        except _Widened:
            continue
        values = enumerate(_values(forms, results))
        return [content(g, node, value) if place in unwrapped else value for place, value in values]


def content(g: Builder, node: Node, value: Tensor) -> Tensor:
    """What an optional holds. Any other value is itself."""
    if not isinstance(value, OptionalValue):
        return value
    g.insist(value.present[()], "the optional is empty")
    if value.is_tensor:
        return sequences.element_at(g, node.values, value.items, build.index_value(0))
    return SequenceValue(value.items)
