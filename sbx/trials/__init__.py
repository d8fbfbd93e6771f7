"""One task, tried by several agents at once."""
