"""Passes from program to program. Each keeps the values of the outputs, and the order of their elements."""
