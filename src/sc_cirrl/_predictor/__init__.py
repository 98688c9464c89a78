"""Stage 2: a score for each response, from what the latents miss."""
