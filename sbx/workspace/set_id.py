"""A seccomp filter that keeps the file server from giving a host file a set-id bit.

It cannot see the mode that openat2 gives a new file. The kernel clears the bits at that file's first write.
"""

import errno
import stat
import struct

_X86_64 = 0xC000003E
# Which argument is the mode, for open, creat, chmod, fchmod, mknod, openat, mknodat, fchmodat and fchmodat2.
# The kernel ignores these bits for a new folder.
_MODE_ARGUMENT = {2: 2, 85: 1, 90: 1, 91: 1, 133: 1, 257: 3, 259: 2, 268: 2, 452: 2}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM


def seccomp_filter() -> bytes:
    """Each instruction is an operation, how far to jump if true and if false, and a value."""
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _X86_64), (_RETURN, 0, 0, _REFUSE), (_LOAD, 0, 0, 0)]
    for call, argument in _MODE_ARGUMENT.items():
        program += [
            (_IF_EQUAL, 0, 4, call),
            (_LOAD, 0, 0, 16 + 8 * argument),
            (_IF_ANY_BIT, 0, 1, stat.S_ISUID | stat.S_ISGID),
            (_RETURN, 0, 0, _REFUSE),
            (_RETURN, 0, 0, _ALLOW),
        ]
    return b"".join(struct.pack("HBBI", *each) for each in [*program, (_RETURN, 0, 0, _ALLOW)])
