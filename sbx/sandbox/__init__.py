"""A sandbox's record, the calls to its supervisor, and the base classes of steps and services."""
