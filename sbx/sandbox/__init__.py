"""A sandbox's record, the calls to its supervisor, and the base class of steps."""
