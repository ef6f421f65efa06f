"""Runs a plain NumPy function on tensors, and tells when what it recorded no longer holds."""
