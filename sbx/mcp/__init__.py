"""The gateway to MCP servers on the host."""
