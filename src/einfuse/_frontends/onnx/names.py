"""The names of dimensions are hints: ONNX says that those of one name are equal, but models are fed as if it did not.

So each gets a size of its own, and the model is imported once to learn which of them its operators bring together.
Those then share a size, which gives the code that the names would have, and the others are free to differ.
"""

from collections.abc import Callable, Container, Mapping, Sequence

from einfuse._base.errors import Error, NeedsValues
from einfuse._expr.index import Index, Size, Var
from einfuse._ops.builder import Builder
from einfuse._ops.equalities import AllEqual
from einfuse._tensor.ir import Input, Program

Import = Callable[[Builder, Sequence[Input]], Program]


def import_with_hints(run: Import, inputs: Sequence[Input], names: Container[str], takes_hints: bool) -> Program:
    """`inputs` have one size for each of the model's `names`. Without `takes_hints`, those mean nothing at all."""
    separate, hints = _separated(inputs, names)
    if not takes_hints or len(set(hints.values())) == len(hints):
        return run(Builder(), separate)
    probe = Builder(hints, is_probe=True)
    try:
        program = run(probe, separate)
    except AllEqual:
        return run(Builder(), inputs)
    except Error as refusal:
        try:
            return run(Builder(), inputs)
        except NeedsValues as need:
            raise (refusal if isinstance(refusal, NeedsValues) else need) from None
    firsts: dict[tuple[Index, ...], Index] = {}
    shared = {x: firsts.setdefault((name, *probe.resolve([x.index])), x.index) for x, name in hints.items()}
    if len(firsts) == len(hints):
        return program
    return run(Builder(hints), [Input(x.name, [n.substitute(shared) for n in x.shape], x.dtype) for x in separate])


def _separated(inputs: Sequence[Input], names: Container[str]) -> tuple[list[Input], Mapping[Var, Index]]:
    """The first dimension of each name keeps it."""
    hints: dict[Var, Index] = {}

    def own(tensor: Input, axis: int, extent: Index) -> Index:
        if not isinstance(size := extent.atom, Size) or size.name.replace("##", "#") not in names:
            return extent
        while size in hints:
            size = Size(f"{size.name} of {tensor.name}.{axis}")
        hints[size] = extent
        return size.index

    return [Input(x.name, [own(x, *pair) for pair in enumerate(x.shape)], x.dtype) for x in inputs], hints
