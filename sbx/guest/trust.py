"""Operations for egress."""
