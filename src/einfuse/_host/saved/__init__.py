"""Saved modules. docs/saved-format.md is the specification: every later release must read what it describes."""
