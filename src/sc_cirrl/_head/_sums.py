"""Each environment's sums of products of (1, latents, score, response): all that the head needs of the cells."""

from dataclasses import dataclass

import numpy as np

from sc_cirrl._utils._groups import members


@dataclass(frozen=True)
class Sums:
    #: (sets of cells, environments, 1 + latents, 1 + latents). Responses measured in the same cells share a set.
    of_latents: np.ndarray
    cell_set: np.ndarray
    #: (responses, environments, 2, latents + 3): the rows of the score and of the response.
    of_responses: np.ndarray

    @classmethod
    def of(cls, latents: np.ndarray, score: np.ndarray, y: np.ndarray, env: np.ndarray, n_envs: int) -> "Sums":
        """Sum over the cells that have an environment and the response."""
        is_known, size = ~np.isnan(y), 1 + latents.shape[1]
        _, examples, cell_set = np.unique(
            np.array([np.packbits(known & (env >= 0)).tobytes() for known in is_known.T], object), True, True
        )
        of_latents, of_responses = (
            np.zeros((len(examples), n_envs, size, size)),
            np.zeros((y.shape[1], n_envs, 2, size + 2)),
        )
        for i, rows in enumerate(members(env, n_envs)):
            design, known = np.column_stack([np.ones(len(rows)), latents[rows]]), is_known[rows].T
            pair = np.where(known[:, None], np.stack([score[rows].T, y[rows].T], axis=1, dtype=float), 0)
            of_latents[:, i] = [(design.T * known[example]) @ design for example in examples]
            of_responses[:, i] = np.concatenate([pair @ design, pair @ pair.mT], axis=2)
        return cls(of_latents, cell_set, of_responses)

    def __getitem__(self, response: int) -> np.ndarray:
        """One response's full sums, as (environments, latents + 3, latents + 3)."""
        rows = self.of_responses[response]
        return np.block([[self.of_latents[self.cell_set[response]], rows[..., :-2].mT], [rows]])


def about(origin: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """From raw moments of (1, values) to the second moments of the values about `origin`."""
    shift = np.column_stack([-origin, np.eye(len(origin))])
    return shift @ moments @ shift.T
