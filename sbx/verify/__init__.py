"""Checks that attack the sandbox from inside a real guest, and judge the outcome on the host."""
