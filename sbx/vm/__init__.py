"""The virtual machine: libvirt, QEMU, disks and saved memory."""

import os

# libvirt reads this as it is imported. Its errors reach us as exceptions, and its warnings are noise.
os.environ.setdefault("LIBVIRT_DEBUG", "error")
