"""Stage 4: from a perturbation's cells as a group to its effect on a response."""
