"""How a stage walks memory, in numbers for the sizes of a task: the runs, footprint and strides of each access."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from einfuse._backends.script import address_of
from einfuse._expr.index import Atom, Axis, FloorDiv, Index, Mod
from einfuse._expr.scalar import Read
from einfuse._search.task import Task
from einfuse._tensor.ir import Stage, indices_of, tensor_of
from einfuse._tensor.patterns import has_conditions, instructions

_STREAMS = 24  # that a hardware prefetcher follows
LINE = 64
SCATTERED = 1 << 20

Box = list[int]  # a length for each axis of a stage


class _Term(NamedTuple):
    """`(axis // divisor % modulus) * scale`, in a subscript."""

    axis: int
    scale: int
    divisor: int
    modulus: int


@dataclass(frozen=True, eq=False)
class Access:
    source: str
    bytes: int
    subscripts: tuple[tuple[_Term, ...], ...]
    axes: frozenset[int]
    address: tuple[_Term, ...]  # by rising scale

    def runs(self, box: Box) -> tuple[int, int]:
        """How many separate runs of memory the box touches, and the bytes of each."""
        count, length = 1, 1
        for axis, scale, divisor, modulus in self.address:
            steps = min(-(-box[axis] // divisor), modulus)
            if scale * self.bytes <= length * self.bytes + LINE:
                length += scale * (steps - 1)
            else:
                count *= steps
        return count, length * self.bytes

    def streamed(self, boxes: list[Box]) -> int:
        """The bytes that it reads in a row, while it has few enough runs for the prefetcher to follow."""
        return next((size for count, size in map(self.runs, boxes) if count <= _STREAMS), LINE)

    def reach(self, box: Box) -> list[int]:
        """How many values each subscript spans over the box."""
        return [
            1 + sum(scale * (min(-(-box[axis] // divisor), modulus) - 1) for axis, scale, divisor, modulus in terms)
            for terms in self.subscripts
        ]

    def footprint(self, box: Box) -> int:
        """In bytes of whole cache lines."""
        elements = min(prod(self.reach(box)), prod(box[axis] for axis in self.axes))
        run = max(
            (box[x.axis] for terms in self.subscripts[-1:] for x in terms if x.scale == x.divisor == 1), default=1
        )
        return elements * max(self.bytes, LINE // run if len(self.subscripts) == 1 else 0)

    def stride(self, axis: int, width: int) -> int:
        """Between the lanes of a vector of `width` along the axis."""
        stride = 0
        for place, terms in enumerate(reversed(self.subscripts)):
            for term in (term for term in terms if term.axis == axis and term.divisor % width):
                plain = not place and term.divisor == 1 and (term.modulus == SCATTERED or term.modulus % width == 0)
                stride += term.scale if plain else SCATTERED
        return stride


class Work(NamedTuple):
    """A stage's reads, its store as one more access, and the cost of its body."""

    reads: list[Access]
    store: Access
    instructions: int
    conditions: bool


def work_of(task: Task, stage: Stage) -> Work:
    def terms(index: Index, scale: int = 1, divisor: int = 1, modulus: int = SCATTERED) -> list[_Term]:
        found: list[_Term] = []
        for atoms, times in index.terms:
            moving = [atom for atom in atoms if any(isinstance(var, Axis) for var in atom.vars)]
            fixed = prod(task.value(atom.index) for atom in atoms if atom not in moving and not atom.lookups)
            found += [x for atom in moving for x in of_atom(atom, scale * abs(times) * fixed, divisor, modulus)]
        return found

    def of_atom(atom: Atom, scale: int, divisor: int, modulus: int) -> list[_Term]:
        if isinstance(atom, FloorDiv | Mod) and not atom.lookups:
            number = max(task.value(atom.b), 1)
            return terms(atom.a, scale, *((divisor, number) if isinstance(atom, Mod) else (divisor * number, modulus)))
        axes = [stage.all_axes.index(var) for var in atom.vars if isinstance(var, Axis)]
        return [_Term(axis, scale, divisor, modulus) for axis in sorted(axes)]

    def access(read: Read) -> Access:
        subscripts = tuple(tuple(terms(index)) for index in read.indices)
        axes = frozenset(term.axis for found in subscripts for term in found)
        address = tuple(sorted(terms(address_of(read)), key=lambda term: term.scale))
        return Access(tensor_of(read).name, read.dtype.bytes, subscripts, axes, address)

    store = access(Read(stage, indices_of(stage.axes)))
    return Work(list(map(access, stage.reads)), store, instructions(stage.body), has_conditions(stage.body))
