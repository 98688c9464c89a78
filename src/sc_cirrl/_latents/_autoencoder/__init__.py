"""The default recipe: a light distributional autoencoder for noisy screens."""
