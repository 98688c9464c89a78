"""Signs, in a regression on the predictors, that they give a response away."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sc_cirrl._data._layout import embedded_response_error
from sc_cirrl._utils._linear import column_scale
from sc_cirrl._utils._messages import listing

_CELLS_FOR_EACH_GENE = 3
#: The squared partial correlations that are negative, less the others. Real screens reach 0.1, and a leak 1 to 100.
_SHARED_TOTAL = 0.3


@dataclass(frozen=True)
class Regression:
    """Least squares of one response on the genes, with the response in units of its standard deviation."""

    genes: np.ndarray
    #: Per unit of each gene's own values.
    coef: np.ndarray
    #: The variance of each gene that no other gene explains.
    own_variance: np.ndarray
    residual_variance: float
    n_cells: int

    @property
    def t(self) -> np.ndarray:
        return self.coef * np.sqrt(self.own_variance * self.n_cells / self.residual_variance)

    @property
    def carried_noise(self) -> float:
        """The genes' own noise that the fit carries, over what it leaves unexplained.

        A response that follows the cell's state keeps this under 1, as least squares would otherwise shrink more.
        """
        return float(self.coef**2 @ self.own_variance / self.residual_variance)


def regressions(x: np.ndarray, y: np.ndarray) -> list[Regression]:
    """One for each response, on as many of the genes that vary most with them as the cells can support."""
    x = x - x.mean(axis=0)
    scale = column_scale(np.einsum("ij,ij->j", x, x) / len(x))
    x /= scale
    y = y - np.nanmean(y, axis=0)
    y = np.nan_to_num(y / column_scale(np.nanvar(y, axis=0))).astype(np.float32)
    cross = (x.T @ y).astype(float) / len(x)
    genes = np.sort(np.argsort(-np.abs(cross).max(axis=1), kind="stable")[: max(1, len(x) // _CELLS_FOR_EACH_GENE)])
    genes = genes[x.any(axis=0)[genes]]
    x = x if len(genes) == x.shape[1] else x[:, genes]
    root = linalg.cholesky((x.T @ x).astype(float) / len(x) + 1e-4 * np.eye(len(genes)), check_finite=False)
    inverse_root = linalg.lapack.dtrtri(root)[0]
    coef = inverse_root @ (inverse_root.T @ cross[genes])
    freedom = len(x) - len(genes)
    residual = np.maximum(np.square(y - x @ coef.astype(np.float32)).sum(axis=0) / freedom, 1e-8)
    own = scale[genes] ** 2 / np.einsum("ij,ij->i", inverse_root, inverse_root)
    return [Regression(genes, c / scale[genes], own, float(r), len(x)) for c, r in zip(coef.T, residual, strict=True)]


def _shares_a_total(fit: Regression) -> bool:
    """Whether the response falls as many genes rise, the rest held fixed, and rises with hardly any."""
    partial_r2 = fit.t**2 / (fit.t**2 + fit.n_cells)
    n_falling, n_rising = (fit.t < -2.5).sum(), (fit.t > 2.5).sum()
    is_one_sided = n_falling >= 3 if n_rising == 0 else n_falling >= max(4 * n_rising, 15)
    return bool(is_one_sided and -np.sign(fit.t) @ partial_r2 > _SHARED_TOTAL)


def refuse_shared_total(x: np.ndarray, y: np.ndarray, responses: np.ndarray) -> None:
    """For values of an unknown scale: refuse a constant weighted sum, of the values, their squares or exponentials."""
    views = [(x, y), (x**2, y**2)]
    x, y = x - x.mean(axis=0), y - np.nanmean(y, axis=0)
    views += [(np.exp(np.clip(slope * x, -8, 8)), np.exp(np.clip(slope * y, -8, 8))) for slope in (0.6, 1)]
    for view in views:
        if (is_shared := np.array([_shares_a_total(fit) for fit in regressions(*view)])).any():
            raise ValueError(
                f"The other genes give {listing(responses[is_shared])} away: the cells were normalised or centred with "
                "it, in a way that cannot be undone, as with Pearson residuals, centred logs or `regress_out`. "
                "Fit on the counts or on their normalised logs, with `layer=`."
            )


def _is_an_average(weights: np.ndarray, at_least: int, tolerance: float) -> bool:
    return len(weights) >= at_least and bool(weights.std() < tolerance * abs(weights.mean()))


def refuse_own_genes(fit: Regression, response: str, names: np.ndarray, *, is_sequencing: bool) -> None:
    """Refuse a score that follows some genes' very noise, as only a sum of their values does."""
    is_clear = np.abs(fit.t) > 5
    if not is_clear.any():
        return
    is_own = is_clear & (np.abs(fit.coef) > 0.5 * np.abs(fit.coef[np.abs(fit.t).argmax()]))
    weights, noise = fit.coef[is_own], fit.carried_noise
    if is_sequencing:
        is_computed = noise > 25 or (noise > 8 and _is_an_average(weights, 2, 0.15))
        is_computed |= noise > 1.5 and _is_an_average(weights, 8, 0.3)
    else:  # values without sampling noise can be a cause of the response, and determine it
        is_computed = noise > 1000 and _is_an_average(weights, 2, 0.01)
    if is_computed:
        raise ValueError(
            f"The response {response!r} was computed from the predictors {listing(names[fit.genes[is_own]], 50)}, so "
            "predicting it from them would say nothing. Leave its genes out with `exclude=`."
        )


def refuse_embedded(embedding: np.ndarray, genes: np.ndarray, y: np.ndarray, responses: np.ndarray, key: str) -> None:
    """Refuse an embedding that knows a gene's own noise: most of what the other genes leave unexplained."""
    alone, together = regressions(genes, y), regressions(np.hstack([embedding, genes]), y)
    pairs = zip(responses, alone, together, strict=True)
    if known := [name for name, before, after in pairs if after.residual_variance < 0.5 * before.residual_variance]:
        raise embedded_response_error(key, known)
