"""A small program for tests of the runtime, with its inputs and results."""

import numpy as np

# Sums along both axes, so there are several phases and tensors in the arena.
TEXT = """- einstein_v2("r[N] +=! x[N, M]; t[N, M] = x[N, M] + r[N]; c[M] >=! t[N, M]; y[N, M] = t[N, M] - c[M]",
          input_dict={"x": "float32[n:8, m:8]"})"""


def problem(seed, shape=(300, 211)):
    x = np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)
    t = x + x.sum(1, keepdims=True)
    return x, t - t.max(0)
