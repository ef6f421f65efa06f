"""Errors, element types, limits, files and machine code: what every other package needs."""
