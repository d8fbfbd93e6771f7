"""The proxy that all traffic of a guest passes."""
