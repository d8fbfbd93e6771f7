"""Reaching a guest's servers from the host."""
