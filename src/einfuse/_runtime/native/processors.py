"""The functions of `system.py` that are single instructions, as LLVM IR for each architecture."""

from einfuse._target.cpu import IEEE_MODE

X86 = {
    "pause": """
define internal i64 @$symbol() nounwind "target-cpu"="x86-64" {
  call void @llvm.x86.sse2.pause()
  ret i64 0
}""",
    "use_default_arithmetic": f"""
define internal i64 @$symbol() nounwind "target-cpu"="x86-64" {{
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %modes = load i32, ptr %slot
  store i32 {IEEE_MODE}, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  %wide = zext i32 %modes to i64
  ret i64 %wide
}}""",
    "restore_arithmetic": """
define internal i64 @$symbol(i64 %modes) nounwind "target-cpu"="x86-64" {
  %slot = alloca i64
  store i64 %modes, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret i64 0
}""",
    # LLVM has no intrinsic for cpuid, and llvmlite assembles only for the host, so it is given as the bytes of:
    # push rbx; mov eax, edi; mov ecx, esi; mov rsi, rdx; cpuid; mov [rsi], eax; mov [rsi+4], ebx; mov [rsi+8], ecx;
    # mov [rsi+12], edx; pop rbx; ret
    "ask_processor": r"""
define internal x86_64_sysvcc void @cpuid(i64 %leaf, i64 %subleaf, i64 %answers) naked noinline nounwind
    prologue [23 x i8] c"\53\89\F8\89\F1\48\89\D6\0F\A2\89\06\89\5E\04\89\4E\08\89\56\0C\5B\C3" {
  unreachable
}
define internal i64 @$symbol(i64 %leaf, i64 %subleaf, i64 %answers) nounwind "target-cpu"="x86-64" {
  call x86_64_sysvcc void @cpuid(i64 %leaf, i64 %subleaf, i64 %answers)
  ret i64 0
}""",
    "saved_registers": """
define internal i64 @$symbol() nounwind "target-cpu"="x86-64" "target-features"="+xsave" {
  %bits = call i64 @llvm.x86.xgetbv(i32 0)
  ret i64 %bits
}""",
    "arm_features": "define internal i64 @$symbol() nounwind {\n  ret i64 0\n}",
}

AARCH64 = {
    "pause": """
define internal i64 @$symbol() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret i64 0
}""",
    "use_default_arithmetic": """
define internal i64 @$symbol() nounwind {
  %modes = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 0)
  ret i64 %modes
}""",
    "restore_arithmetic": """
define internal i64 @$symbol(i64 %modes) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %modes)
  ret i64 0
}""",
    "ask_processor": "define internal i64 @$symbol(i64 %leaf, i64 %subleaf, i64 %answers) nounwind {\n  ret i64 0\n}",
    "saved_registers": "define internal i64 @$symbol() nounwind {\n  ret i64 0\n}",
}
