"""Sync mode: the guest works on its own disk, and changes flow both ways."""
