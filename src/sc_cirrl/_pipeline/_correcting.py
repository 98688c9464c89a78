"""From a model's left-out errors to the correction of any group's mean prediction."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sc_cirrl._effects import Corrected, Design, LeftOut, Shifts, correct
from sc_cirrl._head import Head
from sc_cirrl._store import Model


@dataclass(frozen=True)
class Spread:
    """The variance of a training cell's response about its environment's mean, and that of its left-out residual."""

    response: float
    residual: float

    @classmethod
    def of(cls, head: Head) -> "Spread":
        (mse, bias), is_used = head.left_out, np.append(True, head.is_typical[1:])
        if not np.isfinite(mse[is_used]).all():
            raise ValueError(
                f"γ = {head.gamma:g} is unstable once perturbations are left out. Lower it with `set_gamma`."
            )
        sizes = head.sizes[is_used]
        mean, square = (head.sums[is_used, row, -1] / sizes for row in (0, -1))
        response = max(np.average(square - mean**2, weights=sizes), 1e-12 * square.mean())
        return cls(response, max(np.average((mse - bias**2)[is_used], weights=sizes), 1e-8 * response))


def summarised_shifts(model: Model, labels: pd.Index, *, against_training: bool = False) -> Shifts | None:
    """The groups' shifts from the first of them, or from the training controls. A model of format 1 has none."""
    genes, groups = model.gene_model, model.gene_means
    if genes is None or groups is None:
        return None
    rows = pd.Index(groups.labels).get_indexer(labels)
    means, of_one = groups.means[rows], 1 / groups.n_cells[rows]
    origin, of_origin = (
        (genes.control_mean, genes.training.sampling[0] / 2) if against_training else (means[0], of_one[0])
    )
    return genes.basis.summarise(means - origin, of_one + of_origin, groups.targeted[rows])


def corrected(
    model: Model, response: int, head: Head, averaged: np.ndarray, shifts: Shifts | None, fold: np.ndarray
) -> Corrected:
    """Correct groups whose mean predictions, less the controls', are `averaged`. `fold` is blind to each, or −1."""
    spread, (mse, bias) = Spread.of(head), np.nan_to_num(head.left_out, posinf=0)
    observed = head.sums[:, 0, -1] / np.maximum(head.sizes, 1)
    trained, is_typical = observed - observed[0] - bias, head.is_typical
    if shifts is None or model.gene_model is None:
        unit = ((trained[is_typical] ** 2).sum() + spread.response / head.sizes[0]) / (is_typical.sum() + 1)
        old, new = (Design.of_predictions(values, unit) for values in (trained, averaged))
    else:
        genes = model.gene_model
        old, new = (
            Design.of_shifts(values, rows, genes, response)
            for values, rows in ((trained, genes.training), (averaged, shifts))
        )
    left_out = LeftOut(
        old,
        trained + bias,
        bias,
        head.sizes,
        mse - bias**2,
        head.folds.target,
        is_typical,
        head.sizes[0],
        spread.residual,
    )
    return correct(left_out, new, fold, head.folds.is_hidden)
