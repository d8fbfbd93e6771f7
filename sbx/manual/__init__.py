"""Help, completion scripts and man pages, generated from the command line's own definition."""
