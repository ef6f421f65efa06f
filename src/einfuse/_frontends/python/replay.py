"""Turns recorded operators into a program."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType

import numpy as np
import xxhash

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, ProgramError
from einfuse._expr.index import Index, Size, Var, as_index
from einfuse._frontends.python.record import Node, feed, history, substituted
from einfuse._ops.builder import Builder
from einfuse._tensor import ir


@dataclass(frozen=True)
class Recording:
    """The `fed` constants become inputs of those names. `pins` gives numbers for some sizes."""

    outputs: Mapping[str, Node]
    fed: Mapping[Node, str] = field(default_factory=dict)
    pins: Mapping[Var, Index] = field(default_factory=dict)
    with_measured: bool = True

    @cached_property
    def nodes(self) -> list[Node]:
        return history(self.outputs.values(), self.with_measured)

    @cached_property
    def inputs(self) -> list[Node]:
        """Those that the outputs depend on, for values or for sizes, in the order of their declaration."""
        return [node for node in self.nodes if node.operator is feed or node in self.fed]

    def program(self, shapes: Mapping[str, Sequence[int]]) -> ir.Program:
        declared = [node.outline for node in self.inputs if node not in self.fed]
        for name, count in Counter(tensor.name for tensor in declared).items():
            if count > 1:
                raise ProgramError(f"{count} different inputs are named {name!r}; declare it once, or rename them")
        g, made = Builder(), dict[Node, ir.Tensor]()
        pins = {**self.pins, **_pins({tensor.name: tensor.shape for tensor in declared}, shapes)}

        def pinned(index: Index) -> Index:
            return index.substitute(pins)

        for node in self.nodes:
            g.origin = node.place.origin
            arguments = substituted(node.arguments, made.__getitem__, pinned)
            try:
                if node in self.fed:
                    made[node] = ir.Input(self.fed[node], node.outline.shape, node.outline.dtype)
                else:
                    made[node] = node.operator(g, *arguments)
            except ProgramError as error:
                raise ProgramError(f"{g.origin}: {error}") from None
            if isinstance(made[node], ir.Scatter):
                made[node].name = g.origin  # which has no origins, and is reported by its name
            pins |= {size: made[node].shape[axis] for axis, size in node.found_sizes.items()}
        feeds = [tensor for node in self.inputs if isinstance(tensor := made[node], ir.Input)]
        return g.program(feeds, {name: made[node] for name, node in self.outputs.items()})

    @cached_property
    def digest(self) -> str:
        """The same in every process for the same program."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        sizes, digest = dict(self.pins), xxhash.xxh3_128()

        def spell(value: object) -> object:
            match value:
                case tuple():
                    return tuple(map(spell, value))
                case Node():
                    return [numbers[value]]
                case Index():
                    return value.substitute(sizes)
                case FunctionType():
                    assert value.__closure__ is None and "<" not in value.__qualname__
                    return value.__module__, value.__qualname__
                case np.ndarray():
                    return value.dtype, value.shape, content_digest(value)
            return value

        for node in self.nodes:
            arguments = (self.fed[node], node.outline.shape, node.outline.dtype) if node in self.fed else node.arguments
            digest.update(ascii(spell((str(node.place.origin), node.place.text, node.operator, arguments))).encode())
            sizes |= {size: Size(f"#{numbers[node]}_{axis}").index for axis, size in node.found_sizes.items()}
        digest.update(ascii(spell(tuple(self.outputs.items()))).encode())
        return digest.hexdigest()


def content_digest(array: Array) -> int:
    return xxhash.xxh3_128_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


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
