"""Drives the passes from a program to a runnable plan, and caches the result."""
