"""Operations that change the rows of episodes, or say what they mean."""
