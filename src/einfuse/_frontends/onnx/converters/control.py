"""If, Loop and Scan."""

from collections.abc import Sequence

from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import LARGEST_SIZE, Index, as_index
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import control, views
from einfuse._ops.builder import Builder, axis_of, check_rank
from einfuse._ops.generators import full
from einfuse._ops.indexing import row
from einfuse._tensor.ir import Tensor

_SIDES = ("else_branch", "then_branch")


@converts("If")
def _if(g: Builder, node: Node) -> Sequence[Tensor]:
    return control.either(g, node.values.count(node.entry(0)), lambda side: node.run_graph(_SIDES[side], []))


@converts("Loop")
def _loop(g: Builder, node: Node) -> Sequence[Tensor]:
    initial = [node.input(place) for place in range(2, len(node.inputs))]
    trips = as_index(LARGEST_SIZE) if node.optional(0) is None else node.values.count(node.entry(0))
    body, true = node["body"], full(g, [], build.TRUE)
    if not body.output or len(body.input) < 2:
        raise ProgramError("its graph lacks the trip's number, or the condition that it takes and gives")

    def run_body(trip: Tensor, goes_on: Tensor, *states: Tensor) -> list[Tensor]:
        """A body may declare its two scalars as vectors of one element."""
        ranks = [min(len(info.type.tensor_type.shape.dim), 1) for info in body.input]
        scalars = [views.reshape(g, x, [1]) if rank else x for x, rank in zip((trip, goes_on), ranks, strict=False)]
        return node.run_graph("body", [*scalars, *states])

    if node.optional(1) is None and node.optional(0) is None:
        first: Expr = build.TRUE
    elif node.optional(1) is None or _passes_condition_on(node):
        # The loop's length is known when it starts.
        if node.optional(1) is not None and node.entry(1) is not build.TRUE:
            trips = node.values.count(build.select(node.entry(1), build.index_value(trips), 0))
        return control.loop(g, trips, initial, lambda trip, states: run_body(trip, true, *states)[1:])
    else:
        first = node.entry(1)

    def step(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        goes_on, *results = run_body(trip, *states)
        return [views.reshape(g, goes_on, []), *results]

    return control.loop(g, trips, [full(g, [], first), *initial], step, is_conditional=True)[1:]


def _passes_condition_on(node: Node) -> bool:
    body = node["body"]
    sources = {x.output[0]: x.input[0] for x in body.node if x.op_type == "Identity" and x.input and x.output}
    return bool(sources.get(body.output[0].name, body.output[0].name) == body.input[1].name)


def _moved(g: Builder, x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != axis_of(source, x.rank)]
    order.insert(axis_of(target, x.rank), axis_of(source, x.rank))
    return views.transpose(g, x, order)


def _flipped(g: Builder, x: Tensor) -> Tensor:
    return views.narrow(g, x, 0, x.shape[0] - 1, x.shape[0], -1)


def _setting(node: Node, name: str, count: int) -> list[int]:
    values: list[int] = node[name] or [0] * count
    if len(values) != count:
        raise ProgramError(f"{name} has {len(values)} entries instead of {count}")
    return values


def _scanned(g: Builder, node: Node, initial: Sequence[Tensor], sequences: Sequence[Tensor]) -> list[Tensor]:
    """The loop over the first axis of `sequences`."""
    backward = _setting(node, "scan_input_directions" if node.version > 8 else "directions", len(sequences))
    sequences = [_flipped(g, x) if flips else x for x, flips in zip(sequences, backward, strict=True)]

    def step(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return node.run_graph("body", [*states, *(row(g, x, trip) for x in sequences)])

    return control.loop(g, _common_length(g, sequences), initial, step)


def _common_length(g: Builder, sequences: Sequence[Tensor]) -> Index:
    for x in sequences:
        check_rank(x, 1)
        length = g.equate(x.shape[0], sequences[0].shape[0], "one sequence has {} elements, but another {}")
    return length


@converts("Scan")
def _scan(g: Builder, node: Node) -> Sequence[Tensor]:
    operands, count = node.operands, node["num_scan_inputs"]
    if node.version == 8 and node.optional(0) is not None:
        raise UnsupportedError("sequence_lens is not supported; convert the model to opset 9 or later")
    if not 0 < count <= len(operands):
        raise ProgramError(f"it cannot scan {count} of {len(operands)} inputs")
    held = len(operands) - count
    if node.version == 8:  # which has a batch axis first

        def one_of_batch(trip: Tensor, _: Sequence[Tensor]) -> list[Tensor]:
            own = [row(g, x, trip) for x in operands]
            return _scanned(g, node, own[:held], own[held:])

        return control.loop(g, _common_length(g, operands), [], one_of_batch)
    axes = _setting(node, "scan_input_axes", count)
    sequences = [_moved(g, x, axis, 0) for x, axis in zip(operands[held:], axes, strict=True)]
    results = _scanned(g, node, operands[:held], sequences)
    stacks = results[held:]
    backward, axes = (_setting(node, f"scan_output_{what}", len(stacks)) for what in ("directions", "axes"))
    stacks = [_flipped(g, x) if flips else x for x, flips in zip(stacks, backward, strict=True)]
    return [*results[:held], *(_moved(g, x, 0, axis) for x, axis in zip(stacks, axes, strict=True))]
