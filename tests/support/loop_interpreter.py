"""Runs a GPU function in NumPy, all its threads in step, and reports what a device would let pass in silence.

Those faults are accesses out of range or misaligned, races, barriers that some threads miss, and any effect of memory
that was never written. Such a value may be read and computed with, as padding is, but not stored, tested or used as an
address.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import CompilerError
from einfuse._expr.index import Atom, Binary, FloorDiv, Index, Max, Min, Mod, Var
from einfuse._expr.operators import OPERATORS
from einfuse._expr.scalar import Const, Expr, IndexValue, Lookup, NonNeg, Op, postorder
from einfuse._loops import ir
from einfuse._target.gpu import WARP

_NOBODY, _SEVERAL = -1, -2
_PRIVATE = (ir.Space.STACK, ir.Space.SCRATCH)
_BINARY = {FloorDiv: np.floor_divide, Mod: np.mod, Min: np.minimum, Max: np.maximum}


def interpret(function: ir.Function, arrays: Mapping[str, Array], sizes: Mapping[Var, int]) -> bool:
    """`arrays` has each buffer by name, and is written in place. Returns whether every checked index was in range."""
    machine = _Machine(function, arrays, sizes)
    with np.errstate(all="ignore"):
        machine.run(function.body, np.ones(machine.ids.size, bool))
    return machine.is_sound


class _Value(NamedTuple):
    """One element for each thread."""

    data: Array
    undefined: Array


class _Log:
    """Who touched each element in the latest period."""

    def __init__(self, size: int) -> None:
        self.who, self.when = np.full(size, _NOBODY), np.full(size, -1)

    def has_others(self, places: Array, who: Array, when: int) -> Array:
        return np.asarray((self.when[places] == when) & (self.who[places] != who))

    def note(self, places: Array, who: Array, when: int) -> bool:
        """Returns whether anyone else has touched one of them."""
        others = self.has_others(places, who, when)
        self.who[places], self.when[places] = who, when
        others |= self.who[places] != who
        self.who[places[others]] = _SEVERAL
        return bool(others.any())


class _Memory:
    """`starts` has where each thread's copy begins. Each of `logs` has the reads and the writes at one level."""

    def __init__(self, data: Array, size: int, starts: Array, is_defined: bool, levels: int) -> None:
        self.data, self.size, self.starts, self.undefined = data, size, starts, np.full(data.size, not is_defined)
        self.logs = [(_Log(data.size), _Log(data.size)) for _ in range(levels)]


class _Machine:
    def __init__(self, function: ir.Function, arrays: Mapping[str, Array], sizes: Mapping[Var, int]) -> None:
        blocks, self.block_size = function.tasks.evaluate(sizes.__getitem__), function.block_size
        self.ids, self.period, self.is_sound = np.arange(blocks * self.block_size), 0, True
        self.values: dict[Var, Array | int] = dict(sizes)
        for axes, number in zip((function.grid, function.threads), divmod(self.ids, self.block_size), strict=True):
            for axis in axes:
                number, self.values[axis] = divmod(number, max(axis.extent.evaluate(sizes.__getitem__), 1))
        self.memories: dict[ir.Buffer, _Memory] = {}
        written = {line.place.buffer for line in ir.walk(function.body) if isinstance(line, ir.Write)}
        for buffer in function.buffers:
            data = arrays[buffer.name]
            self.memories[buffer] = _Memory(data, data.size, 0 * self.ids, True, 2 * (buffer in written))
        for space, owners in ((ir.Space.SHARED, self.ids // self.block_size), *((x, self.ids) for x in _PRIVATE)):
            for buffer in function.declared(space):
                size = buffer.size.hi
                data = np.zeros(size * (owners.max(initial=0) + 1), buffer.dtype.numpy)
                self.memories[buffer] = _Memory(data, size, owners * size, False, int(space is ir.Space.SHARED))
        self._known: dict[Expr, _Value] = {}
        self._active = self._never = np.zeros(self.ids.size, bool)

    def run(self, body: Sequence[ir.Statement], active: Array) -> None:
        for statement in body if active.any() else ():
            self._known, self._active = {}, active
            match statement:
                case ir.Write(place, value):
                    self._store(place, self._value(value))
                case ir.If(condition, inner):
                    self.run(inner, active & self._defined(condition, "a branch"))
                case ir.For(var, start, stop, inner):
                    first, end = self._index(start), self._index(stop)
                    for trip in range(first.min(), end.max()):
                        self.values[var] = trip
                        self.run(inner, active & (first <= trip) & (trip < end))
                case ir.Barrier():
                    self._require_all("a barrier")
                    self.period += 1
                case ir.WarpProduct():
                    self._warp_product(statement)
                case _:
                    raise CompilerError(f"a GPU has no {type(statement).__name__}")

    def _require_all(self, what: str) -> None:
        by_block = self._active.reshape(-1, self.block_size)
        if (by_block.any(1) > by_block.all(1)).any():
            raise CompilerError(f"some threads do not reach {what}")

    def _defined(self, node: Expr, use: str) -> Array:
        value = self._value(node)
        if (value.undefined & self._active).any():
            raise CompilerError(f"{use} depends on memory that was never written")
        return value.data

    def _index(self, index: Index) -> Array:
        terms = (math.prod(map(self._atom, monomial), start=coefficient) for monomial, coefficient in index.terms)
        return np.asarray(sum(terms, index.offset))

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Lookup):
            return self._defined(atom.value, "an address")
        if isinstance(atom, Var):
            return self.values[atom]
        assert isinstance(atom, Binary)
        a, b = self._index(atom.a), self._index(atom.b)
        return np.asarray(_BINARY[type(atom)](a, np.maximum(b, 1) if isinstance(atom, FloorDiv | Mod) else b))

    def _value(self, root: Expr) -> _Value:
        for node in postorder([root], skip=self._known):
            args = [self._known[arg] for arg in node.args]
            if isinstance(node, ir.Load):
                self._known[node] = self._load(node)
            elif isinstance(node, ir.Exchange):
                self._require_all("a shuffle")
                self._known[node] = _Value(*(part[self.ids ^ node.distance] for part in args[0]))
            elif isinstance(node, ir.Checked):
                value, mask = args
                inside = mask.data & (value.data >= 0) & (value.data < self._index(node.indices[0]))
                self.is_sound &= bool((inside | ~mask.data | ~self._active).all())
                self._known[node] = _Value(
                    np.where(inside, value.data, 0), value.undefined & mask.data | mask.undefined
                )
            elif isinstance(node, Op) and node.name == "select":
                data, undefined = (np.where(args[0].data, *sides) for sides in zip(args[1], args[2], strict=True))
                self._known[node] = _Value(data, undefined | args[0].undefined)
            else:
                data = np.asarray(self._computed(node, [arg.data for arg in args])).astype(node.dtype.numpy)
                undefined = functools.reduce(np.logical_or, (arg.undefined for arg in args), self._never)
                self._known[node] = _Value(np.broadcast_to(data, self.ids.shape), undefined)
        return self._known[root]

    def _computed(self, node: Expr, args: list[Array]) -> object:
        match node:
            case Const():
                return np.frombuffer(node.bits, node.dtype.numpy)
            case IndexValue():
                return self._index(node.index)
            case NonNeg():
                return self._index(node.index) >= 0
            case Op(name="cast"):
                return args[0]
            case Op(name="bitcast"):
                return np.ascontiguousarray(args[0]).view(node.dtype.numpy)
            case Op():
                return OPERATORS[node.name].compute(*args)
        raise CompilerError(f"a GPU has no {type(node).__name__}")

    def _access(self, load: ir.Load, writes: bool) -> tuple[_Memory, Array, Array]:
        """Also which threads take part, and their places in the memory."""
        memory, name = self.memories[load.buffer], load.buffer.name
        taking = self._active & self._defined(load.args[0], "a mask")
        address = np.broadcast_to(self._index(load.indices[0]), self.ids.shape)[taking]
        if ((address < 0) | (address >= memory.size)).any():
            raise CompilerError(f"{name} is accessed out of its range")
        if load.lane and (address % load.lane.width != self.values[load.lane]).any():
            raise CompilerError(f"a vector of {name} is misaligned")
        places, threads = address + memory.starts[taking], self.ids[taking]
        # Barriers order the threads of a block, and nothing orders blocks.
        levels = ((threads, self.period), (threads // self.block_size, 0))
        for (reading, writing), (who, when) in zip(memory.logs, levels, strict=False):
            is_crowded = (writing if writes else reading).note(places, who, when)
            if (writes and is_crowded) or (reading if writes else writing).has_others(places, who, when).any():
                raise CompilerError(f"threads race on {name}")
        return memory, taking, places

    def _load(self, load: ir.Load) -> _Value:
        memory, taking, places = self._access(load, writes=False)
        value = _Value(np.zeros(self.ids.size, load.dtype.numpy), ~taking)
        value.data[taking], value.undefined[taking] = memory.data[places], memory.undefined[places]
        return value

    def _store(self, place: ir.Load, value: _Value) -> None:
        memory, taking, places = self._access(place, writes=True)
        if self.is_sound and place.buffer.space is ir.Space.MEMORY and value.undefined[taking].any():
            raise CompilerError(f"what is stored in {place.buffer.name} depends on memory that was never written")
        memory.data[places], memory.undefined[places] = value.data[taking], value.undefined[taking]

    def _warp_product(self, product: ir.WarpProduct) -> None:
        self._require_all("a product of tiles")
        warp, lane = divmod(self.ids, WARP)
        group, member = divmod(lane, 4)
        a, b = (np.zeros((2, self.ids.size // WARP, 16, width), np.float32) for width in (16, 8))  # values, undefined
        for self.values[ir.PAIR] in (0, 1):
            self._known, k = {}, 2 * member + self.values[ir.PAIR]
            for place, operand in enumerate(product.a):
                a[:, warp, group + place % 2 * 8, k + place // 2 * 8] = [
                    x.astype(np.float32) for x in self._value(operand)
                ]
            for place, operand in enumerate(product.b):
                b[:, warp, k + place * 8, group] = [x.astype(np.float32) for x in self._value(operand)]
        for place, total in enumerate(product.accumulators):
            rows, columns = a[:, warp, group + place // 2 * 8], b.swapaxes(2, 3)[:, warp, 2 * member + place % 2]
            before, undefined = self._load(total), (rows[1] + columns[1]).any(axis=1)
            self._store(total, _Value(before.data + (rows[0] * columns[0]).sum(axis=1), before.undefined | undefined))
