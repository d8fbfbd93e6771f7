"""Talking to a supervisor: the messages that both ends share, and the client."""
