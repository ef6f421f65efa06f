"""Importing this fills the table of converters."""

from einfuse._frontends.tensorflow.converters import elementwise, indexing, layers, lists, shapes, windows

__all__ = ["elementwise", "indexing", "layers", "lists", "shapes", "windows"]
