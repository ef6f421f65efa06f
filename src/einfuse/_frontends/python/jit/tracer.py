"""Runs a function on tensors. What has been seen to vary between calls is left open in the next trace."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import Error, InputError, ProgramError, UnsupportedError
from einfuse._expr.index import Index, Size, Var, as_index
from einfuse._frontends.python import sizes
from einfuse._frontends.python.dispatch import call
from einfuse._frontends.python.jit.arguments import Arguments
from einfuse._frontends.python.jit.namespace import SHARED, Namespace, methods_rebound
from einfuse._frontends.python.jit.trees import Structure, flatten, unflatten
from einfuse._frontends.python.jit.watch import IMMUTABLE, Watch
from einfuse._frontends.python.operands import as_array, from_parts, is_complex, part_type, parts_of, tensor_of
from einfuse._frontends.python.places import call_at, place_of
from einfuse._frontends.python.record import Node, constant, feed
from einfuse._frontends.python.replay import Recording, content_digest
from einfuse._frontends.python.tensor import SHOWN_AS, Tensor
from einfuse._frontends.python.tracing import ACTIVE, NeedsArray, Trace, refused

Shapes = tuple[tuple[int, ...], ...]
_MOST_REMEMBERED = 4096


@dataclass(frozen=True)
class Result:
    """A leaf of the function's result that the module computes. A complex one has its parts along a last axis."""

    is_complex: bool
    is_scalar: bool
    is_weak: bool


@dataclass
class Traced:
    """`feeds` gives each input of the recording: the place of a leaf of the arguments, or an array."""

    recording: Recording
    feeds: list[int | Array]
    structure: Structure
    results: list[object]
    shapes: list[tuple[Index, ...]]
    trace: Trace
    floats: dict[int, str]  # those that it holds only for, in hexadecimal
    watch: Watch
    objects: list[object]  # kept alive, since a signature has only their addresses
    _accepted: set[Shapes] = field(default_factory=set)

    def serves(self, arguments: Arguments) -> bool:
        if self.floats and any(float(arguments.floats[place]).hex() != x for place, x in self.floats.items()):
            return False
        if arguments.shapes in self._accepted:
            return True
        values: dict[Var, int] = {}
        for declared, shape in zip(self.shapes, arguments.shapes, strict=True):
            for extent, number in zip(declared, shape, strict=True):
                if number != (values.setdefault(extent.atom, number) if isinstance(extent.atom, Var) else extent.value):
                    return False
        if any((index.evaluate(values.__getitem__) >= 0) != fact for index, fact in self.trace.facts.items()):
            return False
        if len(self._accepted) < _MOST_REMEMBERED:
            self._accepted.add(arguments.shapes)
        return True

    def pinned(self) -> "Traced":
        """For the sizes of its own call alone."""
        pins = {size: as_index(value) for size, value in self.trace.sizes.items()}
        shapes = [tuple(extent.substitute(pins) for extent in shape) for shape in self.shapes]
        trace = replace(self.trace, facts={})
        return replace(self, recording=replace(self.recording, pins=pins), shapes=shapes, trace=trace, _accepted=set())


class Tracer:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._lifts_arrays = function, False
        inner = function.func if isinstance(function, functools.partial) else function
        self._package = str(getattr(inner, "__module__", None)).partition(".")[0]
        self._place = place_of(inner)
        self._first_seen: dict[Hashable, object] = {}
        self._varying: set[Hashable] = set()

    def inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function on tensors, as part of a larger program."""
        if trace := ACTIVE.get():
            return trace.rebind(self._function)(*args, **kwargs)
        with _tracing(Trace(Namespace(self._package, lifts_arrays=True).rebind)):
            return self.inline(args, kwargs)

    def trace(self, arguments: Arguments, is_general: bool = True) -> Traced:
        watch = Watch([self._function, *arguments.objects], self._package)
        # A second run would draw a second time from a random generator.
        self._lifts_arrays |= watch.is_blind
        try:
            traced: Traced = call_at(self._place, lambda: self._attempt(arguments, watch, is_general))
            return traced
        except Exception as error:
            watch.undo()
            if isinstance(error, NeedsArray) and not self._lifts_arrays:
                self._lifts_arrays = True
            elif is_general and self._varying:
                # Perhaps it needs the very number where it had a size. If not, it fails again, as it would in NumPy.
                is_general = False
            else:
                raise
        return self.trace(arguments, is_general)

    def _varies(self, what: Hashable, value: object) -> bool:
        if len(self._first_seen) > _MOST_REMEMBERED * 16:
            self._first_seen.clear()
        if self._first_seen.setdefault(what, value) != value:
            self._varying.add(what)
        return what in self._varying

    def _attempt(self, arguments: Arguments, watch: Watch, is_general: bool) -> Traced:
        trace, names = Trace(Namespace(self._package, self._lifts_arrays).rebind), arguments.names(self._function)
        leaves, places, shapes = list(arguments.leaves), dict[Node, int](), []
        start = Node(feed, "start", (), DType.BOOL).serial
        symbols: dict[int, Size] = {}  # axes of one extent are taken to go together, until they are seen not to
        for place, array in arguments.arrays.items():
            shape = tuple(
                symbols.setdefault(n, Size(f"{names[place]}_{axis}")).index
                if is_general and self._varies((place, array.ndim, axis), n)
                else as_index(n)
                for axis, n in enumerate(array.shape)
            )
            node, leaves[place] = _input(names[place], shape, array)
            places[node] = place
            shapes.append(shape)
        trace.sizes = {size: n for n, size in symbols.items()}
        for place, number in arguments.floats.items():
            if is_general and self._varies(place, float(number).hex()):
                node = Node(feed, names[place], (), DType.of(type(number)))
                leaves[place], places[node], trace.numbers[node] = Tensor(node), place, number
                leaves[place]._is_weak = type(number) is float
        given = unflatten(arguments.structure, iter(leaves))
        with _tracing(trace), methods_rebound(watch.classes):
            returned: list[Any] = []
            structure = flatten(trace.rebind(self._function)(*given[0], **given[1]), returned)
            results, outputs = _results(returned)
        self._check_effects(arguments, given, leaves, watch, start)
        pins = {size: as_index(trace.sizes[size]) for size in trace.pinned}
        for size, number in pins.items():
            trace.facts[size.index - number] = trace.facts[number - size.index] = True
        recording = Recording(outputs, self._changing_constants(Recording(outputs)), pins)
        if strangers := [x.outline.name for x in recording.inputs if x not in places and x not in recording.fed]:
            raise InputError(f"the function uses the tensor {strangers[0]!r}, which is not among its arguments")
        feeds = [places[node] if node in places else node.arguments[0] for node in recording.inputs]
        open_floats = {places[node] for node in trace.numbers.keys() - trace.numbers_read}
        floats = {place: float(x).hex() for place, x in arguments.floats.items() if place not in open_floats}
        return Traced(recording, feeds, structure, results, shapes, trace, floats, watch, arguments.objects)

    def _check_effects(self, arguments: Arguments, given: Any, leaves: list[Any], watch: Watch, start: int) -> None:
        after: list[Any] = []
        if flatten(given, after) != arguments.structure or any(a is not b for a, b in zip(after, leaves, strict=True)):
            raise self._error("it changes a list, dict or dataclass among its arguments; return the new values")
        if not watch.sees_no_change():
            watch.is_blind = True  # so that each call has the effect too
            stored = Watch([self._function, *arguments.objects], self._package)
            is_new = any(x._latest[0].serial >= start or x._memory.protection == SHARED for x in stored.tensors)
            if is_new or len(stored.sizes) > len(watch.sizes):
                raise self._error("it stores a tensor where the caller would see it; return it instead")

    def _error(self, message: str) -> Error:
        name, file, line = self._place
        return ProgramError(f"{file}:{line}: {name} cannot be compiled: {message}")

    def _changing_constants(self, recording: Recording) -> dict[Node, str]:
        """A constant is known by its line, and by how many came from that line before it."""
        counts, fed = Counter[Hashable](), dict[Node, str]()
        for node in recording.nodes:
            if node.operator is constant:
                (array,) = node.arguments
                counts[kind := (node.place, array.dtype, array.shape)] += 1
                if self._varies((kind, counts[kind]), content_digest(array)):
                    fed[node] = f"constant {len(fed)}"
        return fed


@contextmanager
def _tracing(trace: Trace) -> Iterator[None]:
    token = ACTIVE.set(trace)
    try:
        yield
    except Exception as error:
        if trace.refusal is None:
            raise
        raise trace.refusal.with_traceback(error.__traceback__) from None
    finally:
        ACTIVE.reset(token)
    if trace.refusal is not None:
        raise trace.refusal


def _input(name: str, shape: tuple[Index, ...], array: Array) -> tuple[Node, Tensor]:
    is_pairs = array.dtype.kind == "c"
    try:
        node = Node(feed, name, (*shape, as_index(2)) if is_pairs else shape, part_type(array.dtype))
    except UnsupportedError as error:
        raise InputError(f"argument {name!r}: {error}") from None
    tensor = as_array(from_parts(Tensor(node)[..., 0], Tensor(node)[..., 1]) if is_pairs else Tensor(node))
    tensor._is_dense, tensor._memory.protection = array.flags.c_contiguous, SHARED
    return node, tensor


def _results(returned: list[Any]) -> tuple[list[object], dict[str, Node]]:
    results, outputs = list[object](), dict[str, Node]()
    for leaf in returned:
        if isinstance(leaf, str) and SHOWN_AS in leaf:
            raise refused(UnsupportedError("a tensor has no value until the call, so it cannot become text"))
        if isinstance(leaf, IMMUTABLE):
            results.append(leaf)
            continue
        if not isinstance(leaf, Tensor | sizes.Size | np.ndarray):
            raise refused(UnsupportedError(f"a compiled function cannot return a {type(leaf).__name__}"))
        x = as_array(tensor_of(leaf)) if isinstance(leaf, np.ndarray) else tensor_of(leaf)
        results.append(Result(is_complex(x), x._is_scalar, x._is_weak or isinstance(leaf, sizes.Size)))
        outputs[f"output{len(outputs)}"] = (call(np.stack, parts_of(x), -1) if is_complex(x) else x)._parts[0]
    return results, outputs
