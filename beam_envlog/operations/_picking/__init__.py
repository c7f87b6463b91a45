"""Operations that choose episodes, or label them from a list."""
