"""Row blocks of a matrix, wherever it is stored and wherever they are read."""
