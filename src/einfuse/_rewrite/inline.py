"""Decides which element-wise stages are stored, and substitutes the others into their readers.

A stage is inlined when that computes each element once, or when it is so cheap that recomputing beats storing. It is
kept when a reduction would read each element many times, or when it is what a contraction's result is finished by.
"""

from collections import defaultdict
from dataclasses import dataclass

from einfuse._expr.index import Axis, FloorDiv, Index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read, When, postorder, reads_in
from einfuse._rewrite.rewriter import CHEAP, Form, Rewriter
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.ir import Program, Stage, Tensor, tensor_of
from einfuse._tensor.patterns import (
    carried_stage,
    consumers_of,
    estimate,
    has_conditions,
    instructions,
    points,
    switch_axes,
)

_MOST_COPIES = 8  # of one body, in all its readers
_MOST_PIECES = 64  # of a concatenation
_MOST_NODES, _MOST_INSTRUCTIONS = 400, 1500  # these keep compile time linear in the length of a chain


@dataclass(frozen=True)
class _Use:
    """Once the stages between are inlined, `host` reads the tensor at `indices`."""

    host: Tensor
    indices: tuple[Index, ...]
    guarded: bool


@dataclass(frozen=True)
class _Chain:
    """A stage together with the element-wise stages that feed it alone."""

    cost: int
    streams: int  # tensors of its own size that it reads
    finishes_reduction: bool


def inline_elementwise(program: Program) -> Program:
    inlined, rewriter = _choose(program), Rewriter(program)

    def rule(old: Stage, stage: Stage) -> Form | None:
        small = old in inlined and sum(1 for _ in postorder([stage.body])) <= _MOST_NODES
        small = small and instructions(stage.body) <= _MOST_INSTRUCTIONS
        return rewriter.dissolve(stage) if small else None

    return rewriter.run(rule)


def _choose(program: Program) -> set[Tensor]:
    chains, results = _chains(program), {output.tensor for output in program.outputs}
    uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
    inlined: set[Tensor] = set()
    for tensor in reversed(program.tensors):
        if not tensor.reads:
            if tensor in chains and _should_inline(tensor, chains[tensor], list(uses[tensor])):
                inlined.add(tensor)
            continue
        guarded = _guarded_reads(tensor)
        if tensor in chains and tensor not in results and _should_inline(tensor, chains[tensor], list(uses[tensor])):
            assert isinstance(tensor, Stage)
            inlined.add(tensor)
            for use in uses[tensor]:
                mapper = Mapper(dict(zip(tensor.axes, use.indices, strict=True)))
                for read in tensor.reads:
                    indices = tuple(map(mapper.index, read.indices))
                    uses[tensor_of(read)][_Use(use.host, indices, use.guarded or read in guarded)] = None
        else:
            for read in tensor.reads:
                uses[tensor_of(read)][_Use(tensor, read.indices, read in guarded)] = None
    return inlined


def _guarded_reads(tensor: Tensor) -> set[Read]:
    if not isinstance(tensor, Stage) or not has_conditions(tensor.body):
        return set()
    eager = postorder([tensor.body], lambda node: node.args[:1] if isinstance(node, When) else node.children())
    return set(reads_in(tensor.body)) - set(eager)


def _chains(program: Program) -> dict[Tensor, _Chain]:
    consumers = consumers_of(program.tensors)
    chains: dict[Tensor, _Chain] = {}
    for stage in program.tensors:
        if isinstance(stage, Stage) and stage.reducer is None:
            cost, streams = instructions(stage.body) - _half_casts(stage.body), 0
            finishes = bool(switch_axes(stage))  # it is cheap only while its own axes are unrolled
            finishes |= carried_stage(stage.operands) is not None
            for operand in stage.operands:
                private, alike = len(consumers[operand]) == 1, operand.size is stage.size
                if private and operand in chains:
                    cost, streams = cost + chains[operand].cost, streams + chains[operand].streams
                    finishes |= alike and chains[operand].finishes_reduction
                else:
                    streams += 2 * estimate(operand.size) > estimate(stage.size)
                    finishes |= alike and private and contraction_of(operand) is not None
            chains[stage] = _Chain(cost, streams, finishes)
    return chains


def _half_casts(body: Expr) -> int:
    """They are part of a load or a store."""
    casts = (node for node in postorder([body]) if isinstance(node, Op) and node.name == "cast")
    return sum(cast.dtype.is_half or cast.args[0].dtype.is_half for cast in casts)


def _should_inline(stage: Tensor, chain: _Chain, uses: list[_Use]) -> bool:
    if len(uses) > _MOST_COPIES or any(contraction_of(use.host) and _repeats(stage, use) for use in uses):
        return False
    if len(uses) == 1 and not _repeats(stage, use := uses[0]):
        plain = isinstance(use.host, Stage) and use.host.reducer is None and use.host.size is stage.size
        direct = not use.guarded and all(isinstance(index.atom, Axis) for index in use.indices)
        return not chain.finishes_reduction or (plain and direct)
    if chain.finishes_reduction:
        return False
    if not any(_repeats(stage, use) for use in uses) and _covers_once(stage, uses):
        return True
    repeats = any(_repeats(stage, use) for use in uses)
    return chain.cost <= CHEAP - repeats and chain.streams <= 1


def _covers_once(stage: Tensor, uses: list[_Use]) -> bool:
    """Whether all the uses together evaluate no more elements than the stage has, as its two halves would."""
    total = sum(estimate(points(use.host)) for use in uses if isinstance(use.host, Stage))
    return all(isinstance(use.host, Stage) for use in uses) and total <= estimate(stage.size)


def _repeats(stage: Tensor, use: _Use) -> bool:
    """Whether the host reads one element at several of its points."""
    host = use.host
    if not isinstance(host, Stage):
        return False
    used = {var for index in use.indices for var in index.vars}
    if any(axis not in used for axis in host.all_axes):
        # A piece of a concatenation that is one element wide has no axis for it.
        return not use.guarded or estimate(points(host)) > _MOST_PIECES * estimate(stage.size)
    indirect = any(index.lookups or any(isinstance(atom, FloorDiv) for atom in index.atoms()) for index in use.indices)
    return (indirect or host.reducer is not None) and 2 * estimate(points(host)) > 3 * estimate(stage.size)
