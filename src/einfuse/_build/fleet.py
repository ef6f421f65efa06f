"""Builds one program for several targets, and stores their weights once.

Each target packs its weights in its own way. What all have in common is stored, and each gets a small program that
derives its own from that when the module opens.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from einfuse._base.dtypes import Array
from einfuse._base.limits import ALIGNMENT
from einfuse._build import split
from einfuse._build.settings import Settings
from einfuse._build.workers import shared_workers
from einfuse._host.ir import HostProgram, Unpacking
from einfuse._runtime.memory import allocate
from einfuse._tensor.control import Rebuilder
from einfuse._tensor.ir import Constant, Input, Output, Program, Stage, Tensor, compute, row_major_strides
from einfuse._tensor.provenance import Provenance, recording

_SMALLEST_DERIVED = 16 << 10  # bytes; less is stored for each target, which saves a kernel
_FEWEST_THREADS = 8  # to schedule for, since other hosts will run it; a smaller host loses little by the finer tasks


@dataclass(eq=False)
class _Node:
    """A constant. It may be the value of `stage`, whose operands are other nodes, each with its own shape or flat."""

    array: Array
    stage: Stage | None = None
    operands: dict[Tensor, "_Node"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.digest = xxhash.xxh3_128_digest(_bytes_of(self.array).data)

    def lineage(self) -> Iterator[bytes]:
        yield self.digest
        for operand in self.operands.values():
            yield from operand.lineage()


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def build_fleet(program: Program, first: Settings) -> tuple[list[HostProgram], Array]:
    """A program for each target of the settings, and what they store together."""
    threads = max(first.threads, _FEWEST_THREADS) if first.takes_all_cores else first.threads
    each = [replace(first, target=x.target, tuning=x.tuning, threads=threads) for x in (first, *first.others)]
    with shared_workers():
        built, known = [], dict[Constant, _Node]()
        for settings in each:
            with recording() as provenance:
                host, weights = split.build(program, settings)
            built.append((host, weights.size, _packs(host, weights, provenance, known)))
        holders = Counter(x for _, _, packs in built for x in {y for node in packs.values() for y in node.lineage()})
        store = _Store()
        programs = [
            replace(host, unpacking=_Unpacker(store, holders, len(each)).unpacking(size, packs, settings))
            for settings, (host, size, packs) in zip(each, built, strict=True)
        ]
    return [replace(x, threads=first.threads) for x in programs], store.assemble()


def _packs(host: HostProgram, weights: Array, provenance: Provenance, known: dict[Constant, _Node]) -> dict[int, _Node]:
    """What lies at each offset of the weights."""

    def node(constant: Constant) -> _Node:
        if constant not in known:
            stage = provenance.folds.get(constant) if constant.array.nbytes >= _SMALLEST_DERIVED else None
            operands = {x: node(x) for x in stage.operands if isinstance(x, Constant)} if stage else {}
            known[constant] = _Node(constant.array, stage, dict(operands.items()))
        return known[constant]

    packs = {}
    for start, block in zip(host.starts, provenance.blocks, strict=True):
        for offset, (tensor, operands) in block.items():
            array = np.ndarray([extent.hi for extent in tensor.shape], tensor.dtype.numpy, weights, start + offset)
            if isinstance(tensor, Constant):
                packs[start + offset] = node(tensor)
            elif array.nbytes < _SMALLEST_DERIVED:
                packs[start + offset] = _Node(array)
            else:
                packs[start + offset] = _Node(array, tensor, {param: node(x) for param, x in operands.items()})
    return packs


class _Store:
    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[int, Array]] = {}
        self._size = 0

    def add(self, node: _Node) -> int:
        """Its offset."""
        if node.digest not in self._entries:
            self._entries[node.digest] = self._size, node.array
            self._size += -(-node.array.nbytes // ALIGNMENT) * ALIGNMENT
        return self._entries[node.digest][0]

    def assemble(self) -> Array:
        block = allocate(self._size)
        for offset, array in self._entries.values():
            block[offset : offset + array.nbytes] = _bytes_of(array)
        return block


class _Unpacker:
    """`holders` counts the targets whose weights are, or come from, each content."""

    def __init__(self, store: _Store, holders: Mapping[bytes, int], targets: int) -> None:
        self._store, self._holders, self._targets = store, holders, targets
        self._tensors: dict[_Node, Tensor] = {}
        self._sources: dict[Input, int] = {}

    def unpacking(self, weight_bytes: int, packs: Mapping[int, _Node], settings: Settings) -> Unpacking:
        copies = [(self._store.add(x), at, x.array.nbytes) for at, x in packs.items() if self._is_stored(x)]
        made = {offset: self._tensor(node) for offset, node in packs.items() if not self._is_stored(node)}
        if not made:
            return Unpacking(weight_bytes, tuple(copies))
        outputs = tuple(Output(f"pack{offset}", tensor.shape, tensor) for offset, tensor in made.items())
        plain = Settings(settings.target, settings.threads, settings.progress)
        program, own = split.build(Program(tuple(self._sources), outputs), plain)
        sources = tuple(self._sources.values())
        return Unpacking(weight_bytes, tuple(copies), program, self._store.add(_Node(own)), sources, tuple(made))

    def _is_stored(self, node: _Node) -> bool:
        """Unless it comes from something that more targets have."""
        own = self._holders[node.digest]
        return own == self._targets or all(self._holders[digest] <= own for digest in node.lineage())

    def _tensor(self, node: _Node) -> Tensor:
        if node not in self._tensors:
            if node.stage is None or self._is_stored(node):
                source = Input(f"stored{len(self._sources)}", node.array.shape, Constant("", node.array).dtype)
                self._sources[source], self._tensors[node] = self._store.add(node), source
            else:
                operands = {x: _shaped(self._tensor(operand), x) for x, operand in node.operands.items()}
                whole = Program((), (Output("", node.stage.shape, node.stage),))
                self._tensors[node] = Rebuilder(operands).program(whole).outputs[0].tensor
        return self._tensors[node]


def _shaped(tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.shape == like.shape:
        return tensor
    steps = list(zip(row_major_strides(tensor.shape), tensor.shape, strict=True))
    return compute(tensor.name, like.shape, lambda i: tensor[[i[0] // stride % extent for stride, extent in steps]])
