import os
import struct

import pytest

from sbx.vm import hypervisor, lineage
from sbx.vm.records import FileDigest


def test_a_fork_that_waited_refuses_memory_that_was_written_to_meanwhile(tmp_path):
    path = tmp_path / "memory"
    path.write_bytes(b"devices" + struct.pack("!QQ", 7, 0))
    os.utime(path, ns=(1, 1))
    recorded = FileDigest(path.stat().st_size, 1, lineage.digest(path))
    path.write_bytes(path.read_bytes().replace(b"devices", b"damaged"))
    with pytest.raises(lineage.DamagedError, match="has been altered"):
        hypervisor.load_memory(None, lambda: None, path, recorded, borrowed=True)
