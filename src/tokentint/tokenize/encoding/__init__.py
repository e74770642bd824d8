"""Pieces to ids, with the number of tokens that each piece gets."""
