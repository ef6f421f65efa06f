"""The LLVM IR of `@is_supported`, which says whether this processor can run a target's code."""

from einfuse._target.cpu import Target

_EAX, _EBX, _ECX = range(3)
# For each question, the bit of each feature in the answer. `xgetbv` is last, since it is illegal without osxsave.
_X86 = {
    f"@cpuid(i32 1, i32 0, i64 {_ECX})": {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20}
    | {"movbe": 22, "popcnt": 23, "osxsave": 27, "avx": 28, "f16c": 29},
    f"@cpuid(i32 7, i32 0, i64 {_EBX})": {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    f"@cpuid(i32 7, i32 0, i64 {_ECX})": {"avx512vnni": 11},
    f"@cpuid(i32 7, i32 1, i64 {_EAX})": {"avxvnni": 4},
    f"@cpuid(i32 {0x80000001}, i32 0, i64 {_ECX})": {"sahf": 0, "lzcnt": 5},
    "@llvm.x86.xgetbv(i32 0)": {"xmm": 1, "ymm": 2, "masks": 5, "zmm": 6, "more zmm": 7},
}
_ARM = {"@getauxval(i64 16)": {"neon": 1, "dotprod": 20}}  # AT_HWCAP
# The registers that the operating system must preserve.
_IMPLIED = {"avx": ("osxsave", "xmm", "ymm"), "avx512f": ("masks", "zmm", "more zmm")}

# LLVM has no intrinsic for cpuid, and llvmlite assembles only for the host, so it is given as the bytes of:
# push rbx; mov eax, edi; mov ecx, esi; mov rsi, rdx; cpuid; mov [rsi], eax; mov [rsi+4], ebx; mov [rsi+8], ecx;
# pop rbx; ret
_X86_START = r"""
declare i64 @llvm.x86.xgetbv(i32)
define internal void @ask(i32 %leaf, i32 %subleaf, ptr %answers) naked noinline nounwind
    prologue [20 x i8] c"\53\89\F8\89\F1\48\89\D6\0F\A2\89\06\89\5E\04\89\4E\08\5B\C3" {
  unreachable
}
define internal i64 @cpuid(i32 %leaf, i32 %subleaf, i64 %register) nounwind "target-cpu"="x86-64" {
  %answers = alloca [3 x i32]
  call void @ask(i32 %leaf, i32 %subleaf, ptr %answers)
  %answer.at = getelementptr i32, ptr %answers, i64 %register
  %answer = load i32, ptr %answer.at
  %wide = zext i32 %answer to i64
  ret i64 %wide
}
define internal i1 @is_supported() nounwind "target-cpu"="x86-64" "target-features"="+xsave" {"""
_ARM_START = """
declare i64 @getauxval(i64)
define internal i1 @is_supported() nounwind {"""


def support_check(target: Target) -> str:
    start, questions = (_X86_START, _X86) if target.is_x86 else (_ARM_START, _ARM)
    needed = {*target.features, *(name for feature in target.features for name in _IMPLIED.get(feature, ()))}
    assert needed <= {name for bits in questions.values() for name in bits}
    lines = [start]
    for k, (question, bits) in enumerate(questions.items()):
        if mask := sum(1 << bit for name, bit in bits.items() if name in needed):
            lines += [
                f"  %answer{k} = call i64 {question}",
                f"  %found{k} = and i64 %answer{k}, {mask}",
                f"  %all{k} = icmp eq i64 %found{k}, {mask}",
                f"  br i1 %all{k}, label %next{k}, label %no",
                f"next{k}:",
            ]
    return "\n".join([*lines, "  ret i1 true", "no:", "  ret i1 false", "}"])
