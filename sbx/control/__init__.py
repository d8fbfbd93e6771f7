"""Calls that run in another process: how they are declared, encoded and sent."""
