"""Code generation: the loop IR as LLVM IR."""
