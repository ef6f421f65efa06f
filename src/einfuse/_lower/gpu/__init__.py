"""Lowering for a GPU: the statements that each thread of a launch runs."""
