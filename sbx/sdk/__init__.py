"""The Python API, and the provider for Inspect AI."""
