"""Importing this fills the table of converters."""

from einfuse._frontends.torch.converters import elementwise, indexing, layers, reductions, shapes, windows

__all__ = ["elementwise", "indexing", "layers", "reductions", "shapes", "windows"]
