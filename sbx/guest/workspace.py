"""Operations for workspace."""
