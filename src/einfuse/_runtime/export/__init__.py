"""Turns a plan into a C library. `driver.ll` does at each new size what `sizing.py` does for Python."""
