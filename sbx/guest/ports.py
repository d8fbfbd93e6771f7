"""Operations for ports."""
