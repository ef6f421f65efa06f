"""Errors, element types and debugging options: what every other package needs."""
