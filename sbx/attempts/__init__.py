"""Giving one task to several agents, judging each result apart from its agent, and keeping one."""
