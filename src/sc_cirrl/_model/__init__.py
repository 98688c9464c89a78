"""Networks, losses, training, the head and the baselines: arrays in, arrays out."""
