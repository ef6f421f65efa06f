"""A tensor compiler for Einstein expressions and whole models."""
