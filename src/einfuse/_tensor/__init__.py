"""The tensor IR: programs as graphs of Einstein stages, and the NumPy interpreter that defines their meaning."""
