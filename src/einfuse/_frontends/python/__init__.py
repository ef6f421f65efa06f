"""Programs built in Python. Operators are recorded, and run again when compiling, so that shapes can be pinned."""
