"""Imports graphs of ATen operators. PyTorch has found every shape and type; converters say what is computed."""
