"""Making sandboxes what they should be, and removing them."""
