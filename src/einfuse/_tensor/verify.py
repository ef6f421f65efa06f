"""Checks what every pass relies on: stages are closed and well typed, outputs keep their form, and reads are in range.

A read is proved from the conditions around it and the program's guards. Where that takes more than linear reasoning,
as after a reshape of symbolic sizes, it is proved for a few sets of sizes that the guards allow.
"""

import enum
import itertools
import os
import random
from collections.abc import Iterator, Mapping
from functools import cached_property

from einfuse._base.errors import CompilerError
from einfuse._expr.build import apply
from einfuse._expr.index import ONE, Axis, Index, Var, as_index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source, postorder
from einfuse._tensor.bounds import OutOfRangeError, check_reads, is_in_range
from einfuse._tensor.control import free_sizes
from einfuse._tensor.ir import Input, Program, Scatter, Stage, Tensor, make_axes
from einfuse._tensor.patterns import axes_in

_SAMPLES, _ATTEMPTS = 4, 60
_SIZES = (1, 2, 3, 4, 6, 8, 12, 17, 32)


class Level(enum.IntEnum):
    """How far a program has been rewritten."""

    WRITTEN = enum.auto()  # stages of any form, with no constant folded
    NORMAL = enum.auto()  # no views, no axes of extent 1, constants folded, no two stages alike
    INLINED = enum.auto()  # and only the element-wise stages that are worth storing


class Verifier:
    """For the programs that passes make of `original`. A tensor that several of them share is checked once."""

    def __init__(self, original: Program) -> None:
        self.original = original
        self._facts = [guard.nonneg for guard in (*original.checked, *original.guards)]
        self._checked: set[Tensor] = set()

    def check(self, program: Program, level: Level, after: str) -> None:
        if os.environ.get("EINFUSE_VERIFY") and (fault := self.fault_in(program, level)):
            raise CompilerError(f"after {after}: {fault}")

    def fault_in(self, program: Program, level: Level) -> str | None:
        return next(self._faults(program, level), None)

    def _faults(self, program: Program, level: Level) -> Iterator[str]:
        for old, new in zip(self.original.outputs, program.outputs, strict=True):
            if (old.name, old.shape, old.tensor.dtype) != (new.name, new.shape, new.tensor.dtype):
                yield f"the output {old.name} has changed its name, shape or type"
        bases = {tensor.base for tensor in program.tensors if isinstance(tensor, Scatter)}
        for tensor in program.tensors:
            if isinstance(tensor, Input) and tensor not in program.inputs:
                yield f"{tensor.name} is read, but is no input of the program"
            if isinstance(tensor, Stage) and level > Level.WRITTEN and tensor not in bases and not _is_normal(tensor):
                yield f"this stage is not in normal form: {tensor}"
            if isinstance(tensor, Stage | Scatter) and tensor not in self._checked:
                self._checked.add(tensor)
                yield from (f"{fault} in {tensor}" for fault in self._own_faults(tensor))

    def _own_faults(self, tensor: Stage | Scatter) -> Iterator[str]:
        axes, value = (tensor.all_axes, tensor.body) if isinstance(tensor, Stage) else (tensor.axes, tensor.value)
        if len(set(axes)) < len(axes):
            yield "an axis is listed twice"
        if unbound := axes_in(value).difference(axes):
            yield f"{unbound.pop()} is not an axis"
        if value.dtype is not tensor.dtype:
            yield f"{value.dtype} is stored as {tensor.dtype}"
        for read in (node for node in postorder([value]) if isinstance(node, Read)):
            if not isinstance(read.source, Tensor) or len(read.indices) != read.source.rank:
                yield f"{read} has the wrong number of subscripts"
        if not is_in_range(tensor, self._facts):
            yield from filter(None, (_stray_read(tensor, sizes) for sizes in self._samples))

    @cached_property
    def _samples(self) -> list[dict[Var, Index]]:
        """Sizes that the guards allow: rising, falling, or drawn from so few values that many are equal."""
        program, rng, found = self.original, random.Random(0), []
        used = free_sizes(program).union(*(x.size.vars for x in program.inputs), *(x.vars for x in self._facts))
        variables = sorted(used, key=lambda x: x.name)
        pools = (rng.sample(_SIZES, rng.randint(1, 3)) for _ in range(_ATTEMPTS if variables else 0))
        for values in [_SIZES[1:], _SIZES[::-1], *(rng.choices(pool, k=len(variables)) for pool in pools)]:
            sizes: dict[Var, Index] = dict(zip(variables, map(as_index, itertools.cycle(values)), strict=False))
            if sizes not in found and all(fact.substitute(sizes).lo >= 0 for fact in self._facts):
                found.append(sizes)
        return found[:_SAMPLES]


def _stray_read(tensor: Stage | Scatter, sizes: Mapping[Var, Index]) -> str | None:
    try:
        check_reads(_pinned(tensor, sizes))
    except OutOfRangeError as error:
        return f"{error} when {sizes}"
    return None


def _is_normal(stage: Stage) -> bool:
    extents = [axis.extent for axis in stage.all_axes]
    return ONE not in extents and stage.all_axes == make_axes(stage.shape) + make_axes(extents[stage.rank :], "k")


def _pinned(tensor: Stage | Scatter, sizes: Mapping[Var, Index]) -> Stage:
    """A stage that reads as the tensor does, at these sizes."""
    old = tensor.all_axes if isinstance(tensor, Stage) else tensor.axes
    axes = [Axis(axis.name, axis.extent.substitute(sizes)) for axis in old]
    sources = {x: Tensor(x.name, [extent.substitute(sizes) for extent in x.shape], x.dtype) for x in tensor.operands}

    def read(source: Source, indices: tuple[Index, ...]) -> Expr:
        assert isinstance(source, Tensor)
        return Read(sources[source], indices)

    mapper = Mapper({**sizes, **{a: b.index for a, b in zip(old, axes, strict=True)}}, read)
    value = tensor.body if isinstance(tensor, Stage) else apply("eq", Read(tensor.base, tensor.position), tensor.value)
    return Stage(tensor.name, axes, mapper.expr(value))
