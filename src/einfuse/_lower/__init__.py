"""From a loop nest to the loop IR.

1. `arithmetic` rewrites each stage's body, once, in the operations that the hardware has.
2. `cpu.nest` or `gpu.nest` makes the loops around it, with `reductions` for the accumulators.
3. `values` turns reads into loads. On a CPU that happens in `cpu.unroll`, which copies unrolled loops last.
"""
