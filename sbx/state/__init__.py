"""What sbx keeps on disk."""
