"""Fusion: chooses layouts, groups stages, and cuts each group out as a kernel."""
