"""A private clone: making it, and pulling its work."""
