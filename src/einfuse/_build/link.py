"""Joins compiled kernels into a plan: which memory each launch gets, and which launches may run together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from einfuse._base.dtypes import Array
from einfuse._build.kernels import Compiled, CompiledLaunch
from einfuse._build.weights import Weights
from einfuse._expr.index import Index, Size
from einfuse._fuse.alike import Renaming
from einfuse._fuse.extract import Instance
from einfuse._runtime.plan import Call, Plan, Port, Temporary, sizes_of
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.control import guarded_sizes, sizes_in
from einfuse._tensor.ir import Constant, Program, Reserve, Scatter, Tensor
from einfuse._tensor.kernel import Kernel


@dataclass(eq=False)
class _Memory:
    """A feed, result, constant or temporary. It has a `slot` in the table, counted within its kind, once linked."""

    kind: int
    slot: int = -1
    bytes: Index | None = None
    written: int = -1  # the last phase that writes it
    uses: list[int] = field(default_factory=list)


_PORT, _CONSTANT, _TEMPORARY = range(3)


@dataclass(frozen=True)
class _Pending:
    instance: Instance
    variant: Compiled
    launch: CompiledLaunch
    memories: dict[str, _Memory]
    phase: int


def link_program(
    program: Program,
    instances: Sequence[Instance],
    compiled: Mapping[Kernel, Sequence[Compiled]],
    target: AnyTarget,
    threads: int,
) -> tuple[Plan, Array]:
    """A scatter into a reserve is written in place, and so is no result."""
    grown = {x for x in program.tensors if isinstance(x, Scatter) and isinstance(x.base, Reserve)}
    outputs = [output for output in program.outputs if output.tensor not in grown]
    ports: list[Tensor] = [*program.inputs, *(output.tensor for output in outputs)]
    memories = {tensor: _Memory(_PORT, slot) for slot, tensor in enumerate(ports)}
    memories |= {x: memories[x.base] for x in grown}
    weights, pending = Weights(), list[_Pending]()
    for instance in instances:
        for param, tensor in zip(instance.kernel.params, instance.tensors, strict=True):
            if tensor not in memories and not isinstance(tensor, Constant):
                memories[tensor] = _Memory(_TEMPORARY, bytes=param.size.renamed(instance.renaming) * param.dtype.bytes)
        for variant in compiled[instance.kernel]:
            pending += _launches(instance, _renamed(variant, instance.renaming), memories, weights)
    _reuse_in_place(pending)
    held = list(dict.fromkeys(m for entry in pending for m in entry.memories.values() if m.kind == _TEMPORARY))
    for slot, memory in enumerate(held):
        memory.slot = slot
    feeds = tuple(Port(tensor.name, tensor.dtype, tensor.shape) for tensor in program.inputs)
    starts = (0, len(ports), len(ports) + len(weights.offsets))
    results = tuple(Port(output.name, output.tensor.dtype, output.shape) for output in outputs)
    temporaries = tuple(Temporary(m.bytes, min(m.uses), max(m.uses)) for m in held if m.bytes is not None)
    used = [*(n for port in (*feeds, *results) for n in port.shape), *(x.bytes for x in temporaries)]
    used += [n for x in pending for n in (x.variant.chosen, x.launch.tasks, x.launch.scratch_bytes, *x.launch.costs)]
    others = sizes_in(used).union(guarded_sizes(program), *(entry.launch.sizes for entry in pending))
    sizes = tuple(dict.fromkeys([*sizes_of(feeds), *sorted(others, key=lambda size: size.name)]))
    size_slots = {size: starts[_TEMPORARY] + len(held) + place for place, size in enumerate(sizes)}
    codes = {entry.launch.code.symbol: entry.launch.code for entry in pending}
    numbers = {symbol: number for number, symbol in enumerate(codes)}
    plan = Plan(
        target,
        threads,
        feeds,
        results,
        program.guards,
        tuple(weights.offsets),
        temporaries,
        tuple(codes.values()),
        tuple(_call(entry, numbers[entry.launch.code.symbol], starts, size_slots) for entry in pending),
        sizes,
    )
    return plan, weights.assemble()


def _renamed(variant: Compiled, renaming: Renaming) -> Compiled:
    """But for the sizes of its temporaries."""
    if not renaming:
        return variant
    launches = [
        replace(
            launch,
            sizes=tuple(cast(Size, renaming.get(size, size.index).atom) for size in launch.sizes),
            tasks=launch.tasks.renamed(renaming),
            scratch_bytes=launch.scratch_bytes.renamed(renaming),
            costs=cast(tuple[Index, Index, Index], tuple(cost.renamed(renaming) for cost in launch.costs)),
        )
        for launch in variant.launches
    ]
    return replace(variant, chosen=variant.chosen.renamed(renaming), launches=tuple(launches))


def _launches(
    instance: Instance, variant: Compiled, memories: Mapping[Tensor, _Memory], weights: Weights
) -> list[_Pending]:
    """Each launch runs in the first phase after those that write what it uses."""
    tensors: dict[str, Tensor] = {
        p.name: tensor for p, tensor in zip(instance.kernel.params, instance.tensors, strict=True)
    }
    constants = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Constant)}
    local = {
        param.name: _Memory(
            _TEMPORARY, bytes=param.size.renamed(instance.renaming) * param.dtype.bytes * variant.chosen
        )
        for param in variant.temporaries
    }
    for stage in variant.folded:
        operands = {operand: constants[operand.name] for operand in stage.operands}
        local[stage.name] = _Memory(_CONSTANT, weights.add(stage, operands))
    found = []
    for launch in variant.launches:
        used = {}
        for name in launch.buffers:
            if name in constants:
                used[name] = _Memory(_CONSTANT, weights.add(constants[name], {}))
            else:
                used[name] = local.get(name) or memories[tensors[name]]
        phase = 1 + max((memory.written for memory in used.values()), default=-1)
        for name, memory in used.items():
            memory.uses.append(phase)
            if name in launch.written:
                memory.written = phase
        found.append(_Pending(instance, variant, launch, used, phase))
    return found


def _reuse_in_place(pending: Sequence[_Pending]) -> None:
    """Give a temporary the memory of one that dies where it is born, if every variant that writes it allows that."""
    users: dict[_Memory, list[_Pending]] = defaultdict(list)
    for entry in pending:
        for memory in entry.memories.values():
            users[memory].append(entry)

    def is_last_use(operand: _Memory, entry: _Pending) -> bool:
        rivals = [x for x in users[operand] if x.instance is not entry.instance or x.variant is entry.variant]
        return all(other is entry or other.phase < entry.phase for other in rivals)

    donors: dict[_Memory, list[_Memory]] = {}
    for entry in pending:
        pairs = entry.launch.overwritable
        for name in sorted(entry.launch.written & entry.memories.keys()):
            found = [
                entry.memories[operand] for result, operand in pairs if result == name and operand in entry.memories
            ]
            found = [memory for memory in found if memory.kind == _TEMPORARY and is_last_use(memory, entry)]
            result = entry.memories[name]
            donors[result] = [memory for memory in donors.get(result, found) if memory in found]
    merged: dict[_Memory, _Memory] = {}
    taken: set[_Memory] = set()
    for result, found in donors.items():
        donor = next((memory for memory in found if memory not in taken), None)
        if donor is not None and result.kind == _TEMPORARY:
            taken.add(donor)
            merged[result] = merged.get(donor, donor)
            merged[result].uses += result.uses
    for entry in pending:
        entry.memories.update({name: merged.get(memory, memory) for name, memory in entry.memories.items()})


def _call(entry: _Pending, code: int, starts: Sequence[int], size_slots: Mapping[Size, int]) -> Call:
    launch = entry.launch
    slots = [starts[memory.kind] + memory.slot for memory in entry.memories.values()]
    return Call(
        code,
        (*slots, *(size_slots[size] for size in launch.sizes)),
        entry.phase,
        launch.tasks * entry.variant.chosen,
        launch.scratch_bytes,
        *launch.costs,
        entry.instance.origins,
        entry.instance.boundary,
        tuple(slot for name, slot in zip(entry.memories, slots, strict=True) if name in launch.written),
        tuple(entry.instance.names.items()),
    )
