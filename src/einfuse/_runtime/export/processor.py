"""The LLVM IR of `@is_supported`, which says whether this processor can run a target's code."""

from einfuse._target.cpu import Target

_EBX, _ECX = 0, 32
# For each leaf of the instruction `cpuid`, the bit of each feature.
_BITS = {
    1: {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"osxsave": 27, "avx": 28, "f16c": 29},
    7: {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    0x80000001: {"sahf": 0, "lzcnt": 5},
}
_REGISTERS = {1: _ECX, 7: _EBX, 0x80000001: _ECX}
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE6}  # the registers that the operating system must preserve

# LLVM has no intrinsic for it, and llvmlite assembles only for the host, so the function is given as bytes:
# push rbx; mov eax, edi; xor ecx, ecx; cpuid; mov eax, ebx; shl rcx, 32; or rax, rcx; pop rbx; ret
_CPUID = r"""
declare i64 @llvm.x86.xgetbv(i32)
define internal i64 @cpuid(i32 %leaf) naked noinline nounwind
    prologue [18 x i8] c"\53\89\F8\31\C9\0F\A2\89\D8\48\C1\E1\20\48\09\C8\5B\C3" {
  unreachable
}
"""


def support_check(target: Target) -> str:
    if not target.is_x86:  # every AArch64 core has NEON
        return "define internal i1 @is_supported() nounwind {\n  ret i1 true\n}"
    features = {*target.features, *["osxsave"] * ("avx" in target.features)}
    assert features <= {name for bits in _BITS.values() for name in bits}
    questions = [
        (f"@cpuid(i32 {leaf})", sum(1 << bit + _REGISTERS[leaf] for name, bit in bits.items() if name in features))
        for leaf, bits in _BITS.items()
    ]
    # Last, since the instruction is illegal without osxsave.
    questions += [("@llvm.x86.xgetbv(i32 0)", mask) for name, mask in _SAVED_STATE.items() if name in features]
    lines = ['define internal i1 @is_supported() nounwind "target-cpu"="x86-64" "target-features"="+xsave" {']
    for k, (call, mask) in enumerate(questions):
        lines += [
            f"  %answer{k} = call i64 {call}",
            f"  %found{k} = and i64 %answer{k}, {mask}",
            f"  %all{k} = icmp eq i64 %found{k}, {mask}",
            f"  br i1 %all{k}, label %next{k}, label %no",
            f"next{k}:",
        ]
    return _CPUID + "\n".join([*lines, "  ret i1 true", "no:", "  ret i1 false", "}"])
