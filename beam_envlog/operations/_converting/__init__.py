"""Operations that give episodes the form that a trainer takes."""
