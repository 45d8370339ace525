"""Operations on label sets between reading and writing them."""
