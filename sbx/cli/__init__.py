"""The command line. It parses, calls `sbx.api` and prints; it decides nothing else."""
