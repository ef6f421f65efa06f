"""Lowering for a CPU: tiles, tails and vectors."""
