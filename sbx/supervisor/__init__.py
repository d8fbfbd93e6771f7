"""The process that owns one running sandbox, and the client that talks to it."""
