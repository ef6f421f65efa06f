"""Searches for faster schedules: sketches, evolution, a learned cost model, and measurement."""
