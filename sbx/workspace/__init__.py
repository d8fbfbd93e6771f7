"""The files that a sandbox is given, and the way back for its work."""
