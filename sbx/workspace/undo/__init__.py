"""Taking back what a sandbox did to a project."""
