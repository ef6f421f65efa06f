"""What is particular to a kind of target: its default schedules and its emitter."""
