"""Reaching a guest with ssh, through the channel instead of a port."""
