import torch


def energy_score(observed: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """E‖X − X̂‖ − ½ E‖X̂ − X̂′‖ for each model, from two draws for each cell, stacked along the cells."""
    pair = draws.unflatten(1, (2, -1))
    distance = torch.linalg.vector_norm(pair - observed.unsqueeze(-3), dim=3).mean((1, 2))
    return distance - 0.5 * torch.linalg.vector_norm(torch.sub(*pair.unbind(1)), dim=2).mean(1)
