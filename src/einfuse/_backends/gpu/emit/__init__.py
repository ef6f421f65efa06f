"""The loop IR as C, in the dialects of CUDA and OpenCL."""
