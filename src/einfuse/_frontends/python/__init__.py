"""Programs written in Python, with NumPy's vocabulary. Operators are recorded, and replayed when compiling."""
