"""Folders that are shared with a guest, and their guards."""
