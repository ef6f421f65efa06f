"""Turns a host program into a C library: the same driver, runtime and kernels, behind `native/sessions.py`."""
