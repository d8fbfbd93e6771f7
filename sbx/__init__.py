"""Run a coding agent with full permissions in a per-project microVM."""

from sbx.version import __version__

__all__ = ["__version__"]
