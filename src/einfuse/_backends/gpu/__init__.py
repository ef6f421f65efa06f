"""The back end for CUDA and OpenCL, which differ only in dialect."""
