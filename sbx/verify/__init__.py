"""Trying the boundary from inside a real guest, with every verdict from the host's side."""
