"""Finds the package registries that the host uses, and builds the same settings for a guest."""
