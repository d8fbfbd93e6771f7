"""Limits on the memory that one guest's connections can use. docs/proxy.md lists them."""

MAX_REQUEST_HEAD = 64 * 1024
MAX_RESPONSE_HEAD = 128 * 1024
MAX_READ_AHEAD = 32 << 20
MAX_MODEL_BYTES = 256 << 20
MAX_PIPELINED = 64
MAX_H2_STREAMS = 256
LARGEST_CHUNK = 256 * 1024


def keep_buffers_mapped() -> None:
    """Stop glibc from returning freed buffers to the kernel: the page faults cost more than TLS does.

    After a large block is freed, glibc keeps up to twice that much. See M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(8 * LARGEST_CHUNK)


class BufferBudget:
    """Divides buffer space among connections, so that memory grows much more slowly than their number."""

    def __init__(self) -> None:
        self.chunk = LARGEST_CHUNK  # how much a connection moves at a time
        self.large_windows = 12  # how many more HTTP/2 streams may get a large window
        self.held_bytes = 0  # of bodies that wait on disk for approval
        self.read_ahead = 0  # of bodies that are in memory because a rule had to read them
        self.model_bytes = 0  # the same for requests to models, which can be much larger
        self._connections = 0

    def count(self, change: int) -> None:
        self._connections += change
        self.chunk = max(4 * 1024, min(LARGEST_CHUNK, (1 << 20) // max(self._connections, 1)))
