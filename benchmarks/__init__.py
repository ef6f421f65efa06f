"""The benchmarks: `python -m benchmarks --help`, from the root of a clone."""
