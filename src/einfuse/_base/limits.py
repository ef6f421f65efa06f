"""Numbers that the compiler and the runtime must agree on."""

MOST_THREADS = 1024
MOST_AXES = 64  # NumPy's limit
MOST_STEPS = 1 << 60  # of one stage, so that a count of them fits 64 bits
ALIGNMENT = 64  # of every buffer that the compiler owns: a cache line, and the widest vector
SPARE_BYTES = 1024  # readable after the arena, the weights and scratch: the longest vector loop of the widest type
