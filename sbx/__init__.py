"""Run a coding agent with full permissions in a per-project microVM."""

__version__ = "0.1.0"
