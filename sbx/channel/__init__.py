"""Framing between host and guest. Standard library only: it runs on both sides."""
