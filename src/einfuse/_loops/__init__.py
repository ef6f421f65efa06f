"""The loop IR: what lowering produces and code generators spell out."""
