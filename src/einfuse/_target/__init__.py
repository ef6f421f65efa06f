"""Hardware as data. All that is particular to an operating system is in `host`."""
