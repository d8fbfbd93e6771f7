"""What one guest may take of the proxy. docs/proxy.md states each figure."""

MAX_REQUEST_HEAD = 64 * 1024
MAX_RESPONSE_HEAD = 128 * 1024
MAX_PIPELINED = 64
MAX_H2_STREAMS = 256
LARGEST_CHUNK = 256 * 1024


def keep_buffers_mapped() -> None:
    """glibc hands freed chunks back to the kernel, and faulting them in again costs more than TLS does.

    Once a large block has been freed, it keeps up to twice that much: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(8 * LARGEST_CHUNK)


class Budget:
    """Shares buffer space out, so that memory grows far more slowly than the number of connections."""

    def __init__(self) -> None:
        self.chunk = LARGEST_CHUNK  # how much a connection moves at a time
        self.wide_windows = 12  # how many more HTTP/2 streams may have one
        self.held_bytes = 0  # of bodies that wait on disk for approval
        self._connections = 0

    def count(self, change: int) -> None:
        self._connections += change
        self.chunk = max(4 * 1024, min(LARGEST_CHUNK, (1 << 20) // max(self._connections, 1)))
