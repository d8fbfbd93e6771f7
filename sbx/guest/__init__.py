"""The agent inside the VM. Standard library only, and never trusted by the host."""
