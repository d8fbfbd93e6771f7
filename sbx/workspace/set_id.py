"""A seccomp filter that keeps the file server from giving a host file a set-id bit.

The kernel ignores these bits for a new folder. The filter cannot see the mode that openat2 gives a new
file, but the kernel clears the bits at that file's first write.
"""

import errno
import stat
import struct

from sbx.arch import native

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM


def seccomp_filter() -> bytes:
    """Each instruction is an operation, how far to jump if true and if false, and a value."""
    arch = native()
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, arch.seccomp), (_RETURN, 0, 0, _REFUSE), (_LOAD, 0, 0, 0)]
    for call, argument in arch.mode_arguments.items():
        program += [
            (_IF_EQUAL, 0, 4, call),
            (_LOAD, 0, 0, 16 + 8 * argument),
            (_IF_ANY_BIT, 0, 1, stat.S_ISUID | stat.S_ISGID),
            (_RETURN, 0, 0, _REFUSE),
            (_RETURN, 0, 0, _ALLOW),
        ]
    return b"".join(struct.pack("HBBI", *each) for each in [*program, (_RETURN, 0, 0, _ALLOW)])
