"""Network rules: their storage, and the function that decides on a request."""
