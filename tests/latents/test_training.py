import numpy as np
import pytest
import torch

from sc_cirrl._latents import Decoder
from sc_cirrl._latents._paper import energy_score
from sc_cirrl._latents._training import LATENT_SCALE, Batch, Objective

N_CELLS, N_GENES, N_FACTORS, N_PROGRAMS, N_LATENT, N_GROUPS = 50, 12, 4, 7, 3, 5


def power(matrix, exponent):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def equation_4(objective, basis, decoder, weights, batch):
    """The loss written plainly, with each draw of the decoder made in full."""
    basis, metric, loadings, own = map(torch.tensor, (basis, objective.metric, decoder.loadings, decoder.own_variance))
    scores, deviations, noise = map(torch.tensor, (batch.scores, batch.deviations, batch.noise))
    raw = torch.vstack([torch.eye(N_LATENT), weights["encoder"]])
    encoder = raw @ power(raw.T @ raw, -0.5)
    covariance = basis.T @ (loadings @ loadings.T + torch.diag(own)) @ basis
    free = noise @ power(covariance, 0.5)
    slopes = torch.linalg.solve(encoder.T @ covariance @ encoder, encoder.T @ covariance)
    decoded = free + (scores - free) @ encoder @ slopes
    torch.testing.assert_close(decoded[0] @ encoder, scores @ encoder)
    dpa = energy_score(scores @ metric, (decoded @ metric).flatten(0, 1)[None])
    drawn = (weights["log_sd"] + weights["own_log_sd"][batch.group]).exp() * noise[..., :N_LATENT]
    return dpa + objective.alpha * LATENT_SCALE * energy_score(deviations @ encoder, drawn.flatten(0, 1)[None])


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_and_its_gradient_are_torchs(seed):
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal
    decoder = Decoder(np.zeros(N_GENES), normal((N_GENES, N_FACTORS)), rng.uniform(0.5, 2, N_GENES))
    basis, covariance = normal((N_GENES, N_PROGRAMS)), np.cov(normal((N_GENES, 100)))
    objective = Objective.of(basis, covariance, decoder, N_LATENT, 0.1)
    batch = Batch(*normal((2, N_CELLS, N_PROGRAMS)), np.arange(N_CELLS) % N_GROUPS, normal((2, N_CELLS, N_PROGRAMS)))
    shapes = {
        "encoder": (N_PROGRAMS - N_LATENT, N_LATENT),
        "log_sd": N_LATENT,
        "own_log_sd": (N_GROUPS, N_LATENT),
    }
    weights = {name: 0.3 * normal(shape) for name, shape in shapes.items()}
    losses, gradient = objective(weights, batch)

    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    (loss := equation_4(objective, basis, decoder, tensors, batch)).backward()
    assert losses["loss"] == pytest.approx(loss.item())
    assert list(gradient) == list(weights)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(gradient[name], tensor.grad, atol=1e-7)
