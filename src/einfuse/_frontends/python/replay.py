"""Turns recorded operators into a program."""

from collections import Counter
from collections.abc import Mapping, Sequence

from einfuse._base.errors import InputError, ProgramError
from einfuse._expr.index import Index, Size, Var, as_index
from einfuse._frontends.python.record import Node, Pinning, history
from einfuse._frontends.python.tensor import Tensor
from einfuse._tensor import ir

Outputs = Tensor | Mapping[str, Tensor] | Sequence[Tensor]


def replay(outputs: Outputs, shapes: Mapping[str, Sequence[int]]) -> ir.Program:
    """The inputs are those that the outputs depend on, for values or for sizes, in the order of their declaration."""
    named = _named(outputs)
    nodes = history(named.values())
    inputs = [node for node in nodes if node.is_input]
    for name, count in Counter(node.name for node in inputs).items():
        if count > 1:
            raise ProgramError(f"{count} different inputs are named {name!r}; declare it once, or rename them")
    g, made = Pinning(_pins({node.name: node.outline.shape for node in inputs}, shapes)), dict[Node, ir.Tensor]()
    for place, node in enumerate(nodes):
        g.origin = f"{node.name} #{place}"
        try:
            made[node] = node.make(g, *(made[operand] for operand in node.operands))
        except ProgramError as error:
            raise ProgramError(f"{g.origin}: {error}") from None
    feeds = [tensor for node in inputs if isinstance(tensor := made[node], ir.Input)]
    return g.program(feeds, {name: made[node] for name, node in named.items()})


def _named(outputs: Outputs) -> dict[str, Node]:
    if not isinstance(outputs, Mapping):
        listed = [outputs] if isinstance(outputs, Tensor) else outputs
        outputs = {f"output{place}": tensor for place, tensor in enumerate(listed)}
    if not outputs:
        raise InputError("there are no outputs to compile")
    for name, tensor in outputs.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise InputError(
                f"outputs are tensors of einfuse.ops, named by strings; {name!r} is {type(tensor).__name__}"
            )
    return {name: tensor._node for name, tensor in outputs.items()}


def _pins(declared: Mapping[str, ir.Shape], shapes: Mapping[str, Sequence[int]]) -> dict[Var, Index]:
    pins: dict[Var, Index] = {}
    for name, given in shapes.items():
        if name not in declared:
            raise InputError(f"shapes names {name!r}, but the inputs are: {', '.join(declared) or 'none'}")
        pairs = list(zip(declared[name], given, strict=False))
        if len(given) != len(declared[name]) or any(extent.value not in (None, number) for extent, number in pairs):
            raise InputError(f"input {name!r} has shape {list(declared[name])}, so it cannot be {list(given)}")
        for extent, number in pairs:
            if isinstance(size := extent.atom, Size) and pins.setdefault(size, as_index(number)).value != number:
                raise InputError(f"shapes makes the size {size} both {pins[size]} and {number} (in {name!r})")
    return pins
