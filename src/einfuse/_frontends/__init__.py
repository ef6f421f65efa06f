"""Importers: each turns one source format into a `Program`."""
