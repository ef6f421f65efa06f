"""Turns LLVM IR into object code. Kernels, drivers and the runtime are all built with it."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

import llvmlite.binding as llvm

from einfuse._base.errors import CompilerError

_RESERVED = "+reserve-x18"  # macOS may clear that register at any time
_DEFINITION = re.compile(r"^(define (?!.* prologue ).*) \{$", re.MULTILINE)


def with_attributes(source: str, attributes: str) -> str:
    """Given to every function that the source defines, unless that is given as bytes."""
    return _DEFINITION.sub(lambda found: f"{found[1]} {attributes} {{", source)


def _portable(source: str, triple: str) -> str:
    """Code for Linux also runs on macOS and on Windows, which has no red zone and grows a stack one page at a time."""
    if triple.startswith("aarch64"):
        return source.replace('"target-features"="+', f'"target-features"="{_RESERVED},+')
    if "linux" in triple:
        return with_attributes(source, 'noredzone "probe-stack"="inline-asm"')
    return source


@functools.cache
def _machine(triple: str, cpu: str, level: int = 2) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=_RESERVED if triple.startswith("aarch64") else "", opt=level, reloc="pic", codemodel="small"
    )


def _prepared(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(_portable(source, machine.triple), llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()  # LLVM's own assertions would abort the process
    except RuntimeError as error:
        raise CompilerError(f"einfuse generated invalid LLVM IR: {error}") from error
    # Putting stack slots in registers is the only optimisation that the emitted text needs.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module


@contextlib.contextmanager
def _accumulators_kept_in_registers(triple: str) -> Iterator[None]:
    """LLVM would hoist an epilogue's constants over the loop of a register tile, and spill accumulators to make room.

    On x86 a constant is a cheap operand in memory. Regrouping a tile's integer sums would spill them too. The options
    are the process's, so they are put back for other users.
    """
    llvm.set_option("", f"-disable-machine-licm={triple.startswith('x86'):d}")
    llvm.set_option("", "-x86-machine-combiner=0")
    try:
        yield
    finally:
        llvm.set_option("", "-disable-machine-licm=0")
        llvm.set_option("", "-x86-machine-combiner=1")


def joined(sources: Sequence[str], public: Mapping[str, str], storage: str = "default") -> str:
    """One module for all the sources. Only the functions in `public` can be seen from outside, under new names."""
    context = llvm.create_context()
    whole, *others = (llvm.parse_assembly(source, context) for source in sources)
    for other in others:
        whole.link_in(other)
    for value in (*whole.functions, *whole.global_variables):
        if value.name in public:
            value.name, value.storage_class = public[value.name], storage
        elif not value.is_declaration:
            value.linkage = "internal"
    return str(whole)


def object_code(source: str, triple: str, cpu: str, is_optimised: bool = True) -> bytes:
    machine = _machine(triple, cpu, 2 if is_optimised else 0)
    with _accumulators_kept_in_registers(triple):
        return bytes(machine.emit_object(_prepared(source, machine)))


def assembly(source: str, triple: str, cpu: str) -> str:
    machine = _machine(triple, cpu)
    with _accumulators_kept_in_registers(triple):
        return str(machine.emit_assembly(_prepared(source, machine)))
