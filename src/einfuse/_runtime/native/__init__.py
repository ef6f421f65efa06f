"""The part of the runtime that is written by hand and runs as machine code, in the subset of Python of `language.py`.

A module's own driver, which `_host` generates, calls these functions. They are the same in Python and in a C export.
"""
