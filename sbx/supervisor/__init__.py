"""The process that owns one running sandbox."""
