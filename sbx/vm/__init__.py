"""The virtual machine: libvirt, QEMU, disks and saved memory."""
