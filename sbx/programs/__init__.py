"""Programs in a guest: starting them, attaching to them, and the summary of a run."""
