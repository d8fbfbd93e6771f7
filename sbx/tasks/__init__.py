"""Tasks: several agents at once, each on its own branch and in its own machine."""
