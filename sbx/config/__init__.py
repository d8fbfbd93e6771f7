"""Typed settings, and the reading of files that people write."""
