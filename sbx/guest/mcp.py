"""Operations for mcp."""
