"""The background process that stands in for the supervisor of a sandbox on another machine."""
