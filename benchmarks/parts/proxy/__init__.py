"""The processes that the proxy benchmark starts."""
