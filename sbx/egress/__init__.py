"""The proxy that every connection from the guest passes."""
