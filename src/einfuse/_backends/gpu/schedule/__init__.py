"""The default schedule for a GPU. Its rules are also the search's sketches, with other answers to their choices."""
