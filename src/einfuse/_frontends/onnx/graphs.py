"""The structure of ONNX graphs: what a node is called, what it reads, and the order in which nodes can run."""

from collections.abc import Container, Iterable, Iterator, Sequence

import onnx

from einfuse._base.errors import ProgramError


def label(node: onnx.NodeProto) -> str:
    """Nodes need no name, so one without is known by its first output."""
    return f"{node.op_type} '{node.name or next(filter(None, node.output), '')}'"


def check_text(names: Iterable[object]) -> None:
    """Protobuf hands over as bytes the text that it cannot decode."""
    for name in names:
        if not isinstance(name, str):
            raise ProgramError(f"the name {name!r} is not UTF-8; is the file damaged?")


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def operator_of(node: onnx.NodeProto) -> str:
    """Its name, after its domain unless that is the standard's."""
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and the outer values that its subgraphs use."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            graph = attribute.g
            own = {name for inner in graph.node for name in inner.output}
            own.update(value.name for value in graph.input)
            own.update(tensor.name for tensor in graph.initializer)
            used = [name for inner in graph.node for name in names_read(inner)] + [out.name for out in graph.output]
            yield from (name for name in used if name not in own)


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], results: Iterable[str], given: Container[str]
) -> list[onnx.NodeProto]:
    """The nodes that `results` depend on, each after those that it reads, and otherwise in the order given."""
    nodes = list(nodes)
    makers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, place) != place:
                raise ProgramError(f"{label(node)}: {name!r} is also an output of {label(nodes[makers[name]])}")

    def makers_of(names: Iterable[str], reader: str) -> list[int]:
        found = []
        for name in names:
            if name in makers:
                found.append(makers[name])
            elif name not in given:
                raise ProgramError(f"{reader}: nothing defines {name!r}")
        return found

    needs: dict[int, list[int]] = {}
    pending = makers_of(results, "the graph's outputs")
    while pending:
        place = pending.pop()
        if place not in needs:
            needs[place] = makers_of(names_read(nodes[place]), label(nodes[place]))
            pending += needs[place]

    order: list[onnx.NodeProto] = []
    finished: dict[int, bool] = {}
    stack = [(place, False) for place in sorted(needs, reverse=True)]
    while stack:
        place, is_ready = stack.pop()
        if is_ready:
            finished[place] = True
            order.append(nodes[place])
        elif place not in finished:
            finished[place] = False
            stack += [(place, True), *((needed, False) for needed in needs[place])]
        elif not finished[place]:
            raise ProgramError(f"{label(nodes[place])}: the graph has a cycle through this node")
    return order
