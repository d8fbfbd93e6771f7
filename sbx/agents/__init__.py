"""Agent profiles, their shared layers and their settings in the guest."""
