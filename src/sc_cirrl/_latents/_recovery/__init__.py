"""Recovering the true latents, for data that follow the paper's model."""
