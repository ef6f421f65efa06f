"""The structure of a graph or a function: its edges, and the branches and loops that `Switch` and `Enter` form."""

from collections.abc import Callable, Generator, Hashable, Iterable, MutableMapping
from typing import Any, NamedTuple, TypeVar

from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._frontends.tensorflow.node import attribute

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")
_CONTROL = -1
_IN_LOOP = 2  # beside the two sides of a switch

# A function's edges name outputs. These are the names, where there are several.
_GATES = "i cs f o ci co h"
_OUTPUTS = dict.fromkeys(["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], "y")
_OUTPUTS |= dict.fromkeys(["LSTMBlockCell", "BlockLSTM", "BlockLSTMV2"], _GATES)
_OUTPUTS |= {"TopKV2": "values indices", "Switch": "output_false output_true", "Merge": "output"}
_OUTPUTS |= {"TensorArrayV3": "handle flow"}


class Edge(NamedTuple):
    node: str
    port: int


Conditions = frozenset[tuple[Edge, int]]  # predicates with the values that they must have, and the loops around


class Frame(NamedTuple):
    """A loop. Each variable has a `Merge`, a first value and a next one. `entries` is all that comes from outside."""

    name: str
    merges: list[str]
    initial: list[Edge]
    next: list[Edge]
    test: Edge
    entries: list[Edge]


def label(node: Any) -> str:
    return f"{node.op} '{node.name}'"


def on_demand(root: _K, steps: Callable[[_K], Generator[_K, _V, _V]], known: MutableMapping[_K, _V]) -> _V:
    """Memoised recursion of any depth: `steps(key)` yields each key that it needs, and is sent its value."""
    pending, value = {root: steps(root)} if root not in known else {}, None
    while pending:
        key = next(reversed(pending))
        try:
            needed = pending[key].send(value)  # type: ignore[arg-type]
        except StopIteration as finished:
            value = known[key] = finished.value
            del pending[key]
            continue
        if needed in pending:
            raise ProgramError(f"the graph has a cycle through {needed!r}")
        if (value := known.get(needed)) is None:
            pending[needed] = steps(needed)
    return known[root]


class Graph:
    """`parameters` are names that edges may use besides those of the nodes."""

    def __init__(self, nodes: Iterable[Any], parameters: Iterable[str] = ()) -> None:
        self.nodes: dict[str, Any] = {}
        for node in nodes:
            if self.nodes.setdefault(node.name, node) is not node:
                raise ProgramError(f"two nodes are named {node.name!r}")
        self._parameters = set(parameters)
        self._edges = {name: [self.edge(text, label(node)) for text in node.input] for name, node in self.nodes.items()}
        self._conditions: dict[Edge, Conditions] = {}
        self._is_straight = not any(node.op in ("Switch", "Enter") for node in self.nodes.values())

    def edge(self, text: str, reader: str) -> Edge:
        """From `node`, `node:1`, `^node`, or in a function `node:output:1`."""
        name, *parts = text.removeprefix("^").split(":")
        if (name not in self.nodes and name not in self._parameters) or (parts and not parts[-1].isdecimal()):
            raise ProgramError(f"{reader}: nothing defines {text!r}")
        port = _CONTROL if text.startswith("^") else int(parts[-1]) if parts else 0
        if len(parts) > 1 and name in self.nodes and (outputs := _OUTPUTS.get(self.nodes[name].op)):
            port += [*outputs.split(), parts[0]].index(parts[0])
        return Edge(name, port)

    def operands(self, name: str, least: int = 0) -> list[Edge]:
        found = [edge for edge in self._edges[name] if edge.port != _CONTROL]
        if len(found) < least:
            raise ProgramError(f"{label(self.nodes[name])}: it has {len(found)} inputs instead of {least}")
        return found

    def operator(self, edge: Edge) -> str:
        return self.nodes[edge.node].op if edge.node in self.nodes else ""

    def origin(self, edge: Edge) -> Edge:
        """What is left of an edge without the copies along it."""
        for _ in self.nodes:
            if self.operator(edge) != "Identity":
                break
            edge = self.operands(edge.node, 1)[0]
        return edge

    def unread(self) -> list[str]:
        """But for those inside a branch or a loop, which have no one value."""
        read = {edge.node for edges in self._edges.values() for edge in edges}
        ends = [name for name, node in self.nodes.items() if name not in read and node.op != "Switch"]
        return [name for name in ends if not self.conditions(Edge(name, 0))]

    def predicates(self, edge: Edge) -> Conditions:
        return frozenset(condition for condition in self.conditions(edge) if condition[1] != _IN_LOOP)

    def branch(self, merge: str) -> tuple[Edge, list[Edge], list[Edge]]:
        """The predicate, the inputs for when it is false and true, and what the two sides read from outside."""
        edges, joint = self.operands(merge), self.predicates(Edge(merge, 0))
        sides = {condition: edge for edge in edges for condition in self.predicates(edge) - joint}
        if len(edges) != 2 or sorted(port for _, port in sides) != [0, 1] or len({test for test, _ in sides}) != 1:
            raise UnsupportedError(f"{label(self.nodes[merge])}: its inputs are not the two sides of one condition")
        outside, seen = [], set(edges)
        for edge in edges:  # which grows
            if self.conditions(edge).isdisjoint(sides):
                outside.append(edge)
            else:
                edges += (fresh := [operand for operand in self.operands(edge.node) if operand not in seen])
                seen.update(fresh)
        return min(sides)[0], [sides[side] for side in sorted(sides)], outside

    def frame(self, exit: str) -> tuple[Frame, int]:
        """The loop that this node leaves, and which of its variables it gives."""
        variable, test = self.operands(self.origin(self.operands(exit, 1)[0]).node, 2)[:2]
        loops = sorted(_loops(self.conditions(variable)), key=lambda loop: loop[0].port)
        name = loops[-1][0].node if loops else None
        enters = {x.name for x in self.nodes.values() if x.op == "Enter" and attribute(x, "frame_name") == name}
        merges = {}
        for merge in (x.name for x in self.nodes.values() if x.op == "Merge"):
            first, then = sorted(self.operands(merge, 2)[:2], key=lambda edge: edge.node not in enters)
            if first.node in enters and self.operator(then) == "NextIteration":
                merges[merge] = first, then
        if name is None or variable.node not in merges:
            raise ProgramError(f"{label(self.nodes[exit])}: it does not leave a loop")
        initial, following = ([edges[place] for edges in merges.values()] for place in (0, 1))
        entries = [Edge(enter, 0) for enter in sorted(enters)]
        return Frame(name, list(merges), initial, following, test, entries), list(merges).index(variable.node)

    def conditions(self, edge: Edge) -> Conditions:
        """What must hold for a value to pass along this edge."""
        return frozenset() if self._is_straight else on_demand(edge, self._find_conditions, self._conditions)

    def _find_conditions(self, edge: Edge) -> Generator[Edge, Conditions, Conditions]:
        operator, found = self.operator(edge), []
        for source in self.operands(edge.node, 1) if operator == "Merge" else self._edges.get(edge.node, ()):
            if self.operator(source) != "NextIteration":
                found.append((yield source))
        joint: Conditions = (
            frozenset.intersection(*found) if operator == "Merge" and found else frozenset().union(*found)
        )
        if operator == "Enter":
            return joint | {(Edge(attribute(self.nodes[edge.node], "frame_name"), len(_loops(joint))), _IN_LOOP)}
        if operator == "Exit":
            return joint - set(sorted(_loops(joint), key=lambda loop: loop[0].port)[-1:])
        if operator == "Switch" and edge.port != _CONTROL:
            predicate = self.origin(self.operands(edge.node, 2)[1])
            return joint if self.operator(predicate) == "LoopCond" else joint | {(predicate, edge.port)}
        return joint


def _loops(conditions: Conditions) -> list[tuple[Edge, int]]:
    """Each is named by its frame and its depth."""
    return [condition for condition in conditions if condition[1] == _IN_LOOP]
