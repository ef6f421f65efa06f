"""Imports frozen TensorFlow graphs, with the message classes of TensorBoard and without TensorFlow."""
