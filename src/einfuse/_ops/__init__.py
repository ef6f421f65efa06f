"""Operators, each written once as stages over symbolic shapes and shared by all front ends.

An operator takes a `Builder` first. It states what is computed and leaves optimisation to later passes. Its reads are
in range by construction, given the guards that it asks the builder for.
"""
