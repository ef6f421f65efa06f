"""Antares' einstein_v2 language. The text is parsed with `ast` and interpreted; none of it is ever executed."""

from collections.abc import Iterable, Mapping, Sequence

from einfuse._expr.guard import Guard
from einfuse._expr.index import Index, Size, Var
from einfuse._frontends.einstein.declarations import Sizes, declare_inputs, sizes_in
from einfuse._frontends.einstein.stages import define
from einfuse._frontends.einstein.syntax import split_statements
from einfuse._frontends.einstein.wrapper import evaluate_wrapper
from einfuse._tensor.ir import Input, Output, Program, Scatter, Stage, Tensor, ancestors


def parse(text: str, shapes: Mapping[str, Sequence[int]] | None = None) -> Program:
    """A whole `- einstein_v2(...)` program. `shapes` pins the named sizes of the inputs that it lists."""
    call = evaluate_wrapper(text)
    with call.snippet.blaming(call.nodes["input_dict"]):
        inputs, sizes = declare_inputs(call.input_dict, shapes or {})
    results, guards_of = _define_all(call.statements, inputs, sizes)
    for name in call.extra_outputs:
        if name not in results:
            raise call.snippet.error(call.nodes["extra_outputs"], f"no statement defines the extra output {name}")
    names = sorted({list(results)[-1], *call.extra_outputs})
    needed = ancestors(results[name] for name in names)
    guards = tuple(dict.fromkeys(guard for tensor in needed for guard in guards_of.get(tensor, ())))
    outputs = tuple(Output(name, results[name].shape, results[name]) for name in names)
    return Program(_inputs_needed(inputs.values(), needed, guards), outputs, guards)


def _define_all(
    text: str, tensors: Mapping[str, Tensor], sizes: Sizes
) -> tuple[dict[str, Tensor], dict[Tensor, list[Guard]]]:
    scope, results, guards_of = dict(tensors), dict[str, Tensor](), {}
    for statement in split_statements(text):
        tensor, guards_of[tensor] = define(statement, scope, sizes)
        results.pop(statement.name, None)
        scope[statement.name] = results[statement.name] = tensor
    return results, guards_of


def _inputs_needed(declared: Iterable[Input], tensors: Sequence[Tensor], guards: Sequence[Guard]) -> tuple[Input, ...]:
    """Those that are read, and for each size that these do not carry, the first input that does."""
    indices: list[Index] = [index for guard in guards for index in (guard.nonneg, *guard.shown)]
    variables: set[Var] = set()
    for tensor in tensors:
        if isinstance(tensor, Stage):
            indices += [axis.extent for axis in tensor.all_axes]
            variables |= tensor.body.vars
        elif isinstance(tensor, Scatter):
            indices += [*tensor.position, *(axis.extent for axis in tensor.axes)]
            variables |= tensor.value.vars
    inputs = [tensor for tensor in tensors if isinstance(tensor, Input)]
    used = {var.name for var in variables.union(*(index.vars for index in indices)) if isinstance(var, Size)}
    missing = used - sizes_in(inputs).keys()
    for tensor in declared:
        if carried := missing & sizes_in([tensor]).keys():
            inputs.append(tensor)
            missing -= carried
    return tuple(sorted(inputs, key=lambda tensor: tensor.name))
