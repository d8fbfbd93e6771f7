"""Joining the user's terminal to a program in the guest, which must not be able to misuse it."""
