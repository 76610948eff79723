"""Factor graphs, their values and their transformations."""
