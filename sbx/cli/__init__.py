"""The command line: one thin file for each command group. All printing is here."""
