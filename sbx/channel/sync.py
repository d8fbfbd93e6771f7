"""Resynchronising after a reconnect or a restore, when either side may be in the middle of a frame.

The host writes a fresh token and a newline on the sync port. The guest drops all its streams and writes the
token's marker on the data port. The host, having skipped to that marker, writes it back, and the guest skips
to it in turn. Frames follow. A guest agent that has restarted writes to the sync port to ask for all this.
"""

DATA_PORT = "sbx.data"
SYNC_PORT = "sbx.sync"
TOKEN_LENGTH = 32


def marker(token: bytes) -> bytes:
    return b"\0sbx-sync:" + token
