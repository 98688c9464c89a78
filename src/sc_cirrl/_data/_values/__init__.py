"""What stored values are, and how they become those that the model sees."""
