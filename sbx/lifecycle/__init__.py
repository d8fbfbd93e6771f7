"""Creating, changing, forking and removing sandboxes."""
