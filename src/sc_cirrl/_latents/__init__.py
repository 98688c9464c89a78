"""Stage 1: a representation of the cells."""
