"""The cost model: the cycles of arithmetic and of moving data, from the rates of a target."""
