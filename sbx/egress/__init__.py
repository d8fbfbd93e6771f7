"""The proxy that all of a guest's outbound connections go through."""
