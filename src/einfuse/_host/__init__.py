"""The host program, which drives the kernels: its IR, its lowering to native code, and its three homes.

A compiled module, a saved one and an export to C run the same driver, kernels and weights.
"""
