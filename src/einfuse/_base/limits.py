"""Numbers that the compiler and the runtime must agree on."""

MOST_THREADS = 1024
MOST_AXES = 64  # NumPy's limit
MOST_AXES_IN_A_SEQUENCE = 8  # of one element
MOST_STEPS = 1 << 60  # of one stage, so that a count of them fits 64 bits
MOST_TASKS = 1 << 50  # of one kernel, so that they can be multiplied by the threads
MOST_CYCLES = MOST_STEPS // 32  # in the estimate of one kernel's cost, in which a cycle does up to 32 steps
HUGE_PAGE = 2 << 20
ALIGNMENT = 64  # of every buffer that the compiler owns: a cache line, and the widest vector
SPARE_BYTES = 1024  # readable after the arena, the weights and scratch: the longest vector loop of the widest type
