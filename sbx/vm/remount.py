"""A small program that sets the options of a tmpfs in a running jail.

bubblewrap has no way to refuse huge pages, and before 0.7 none to give a size.
"""

import os

from sbx.base import namespaces

_MS_NOSUID, _MS_NODEV, _MS_REMOUNT = 2, 4, 32


def main(pid: str, path: str, options: str) -> None:
    namespaces.join(pid)
    flags = _MS_REMOUNT | _MS_NOSUID | _MS_NODEV
    namespaces.checked(namespaces.libc.mount(None, os.fsencode(path), None, flags, options.encode()))
