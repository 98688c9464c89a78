"""Stage 3: DRIG on the latents and the score, and its errors on left-out perturbations."""
