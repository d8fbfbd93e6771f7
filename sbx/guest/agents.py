"""Operations for agents."""
