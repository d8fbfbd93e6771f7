"""Guest images: building, caching and booting them."""
