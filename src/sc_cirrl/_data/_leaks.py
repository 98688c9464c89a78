"""Keeping a response out of its own predictors.

Cells that were normalised to a total with the response in it are normalised again without it. What that cannot close
is left to one audit: a regression of each response on the predictors, in the cells that have it. One that follows the
cell's state owes little to any gene's own noise. One that was computed with the genes, or they with it, owes much.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sc_cirrl._data._blocks import evenly_spaced, row_totals
from sc_cirrl._data._genes import Survey
from sc_cirrl._data._normaliser import Normaliser
from sc_cirrl._data._screen import Screen
from sc_cirrl._utils._arrays import column_scale
from sc_cirrl._utils._messages import listing

#: The share of a response's variance that the other genes' sum may give away; and that where it means a refusal.
_TOLERATED_LEAK, _CERTAIN_LEAK = 0.03, 0.2
#: From this many genes on, normalising among them costs little, so weaker signs of a leak suffice.
_WIDE_PANEL = 100
_FEWEST_CELLS, _AUDITED_CELLS, _CELLS_FOR_EACH_GENE = 100, 4000, 3


def _sum_and_responses(survey: Survey, others: np.ndarray, responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The other genes' sum; and each response, and lastly their sum, since responses hide each other only in part."""
    each = survey.linear[:, responses].astype(float)
    return row_totals(survey.linear, others), np.column_stack([each, each.sum(axis=1)])


def _leaked_share(sums: np.ndarray, responses: np.ndarray) -> float:
    """The largest share of a response's variance that the sum of the other genes gives away.

    If others + response + unseen is constant, that share is var(response) / var(others), and it is also the share by
    which adding the response steadies the others' sum. Without such a total, adding a gene makes the sum vary more.
    """
    variance = max(sums.var(), 1e-300)
    return np.minimum(responses.var(axis=0) / variance, 1 - (sums[:, None] + responses).var(axis=0) / variance).max()


def total_leaks(survey: Survey, others: np.ndarray, responses: np.ndarray, depth: np.ndarray | None = None) -> bool:
    """Whether the sum of the other genes gives a response away: as they are, or once divided by `depth`."""
    if not len(responses):
        return False
    sums, each = _sum_and_responses(survey, others, responses)
    if depth is not None:
        return _leaked_share(sums / depth, each / depth[:, None]) > _TOLERATED_LEAK
    # Clipping, or a spread that is only roughly known, would hide the total of scaled values.
    if survey.is_normalised and survey.scale.floor is not None:
        return True
    if not survey.is_normalised or len(others) < _WIDE_PANEL:
        return _leaked_share(sums, each) > _TOLERATED_LEAK
    # With many genes dropped, a large response still lowers the sum of those left. Biology alone explains up to 4%.
    sums, each = sums - sums.mean(), (each - each.mean(axis=0))[:, :-1]
    squares = np.maximum((each**2).sum(axis=0), 1e-300)
    crowded = np.clip(sums @ each / squares, -1, 0) ** 2 * squares
    return survey.total is not None or bool(crowded.max() > 2 * _TOLERATED_LEAK * (sums @ sums))


def refuse_downsampled(survey: Survey, others: np.ndarray, responses: np.ndarray) -> None:
    """Downsampling gives all but the shallow cells exactly one total, or nearly one once genes are dropped."""
    sums, each = _sum_and_responses(survey, others, responses)
    totals = sums + each[:, -1]
    n_tied, n_tied_without = (np.unique(values, return_counts=True)[1].max() for values in (totals, sums))
    is_steady = totals.std() < 0.15 * totals.mean() and _leaked_share(sums, each) > _CERTAIN_LEAK
    if is_steady or n_tied > max(0.2 * len(totals), 1.5 * n_tied_without, 20):
        raise ValueError(
            f"Cells were downsampled to a total that includes {listing(survey.columns.symbols[responses])}, so the "
            "other genes give the response away. Fit on the original counts, with `layer=`; or vouch for these with "
            "transform='none'."
        )


@dataclass(frozen=True)
class _Regression:
    """Least squares of one response on some genes."""

    genes: np.ndarray
    #: Per unit of each gene's own values.
    coef: np.ndarray
    t: np.ndarray
    #: As a share of the response's variance.
    residual_variance: float
    freedom: int

    @property
    def carried_noise(self) -> float:
        """The genes' own noise that the fit carries beyond chance, over what it leaves unexplained."""
        return float((self.t**2 - 1).sum() / self.freedom)


def _regressions(x: np.ndarray, y: np.ndarray) -> list[_Regression]:
    """One for each response, on as many of the genes that vary most with them as the cells can support."""
    x = x - x.mean(axis=0)
    scale = column_scale(np.einsum("ij,ij->j", x, x) / len(x))
    x /= scale
    is_known = ~np.isnan(y)
    y = np.nan_to_num((y - np.nanmean(y, axis=0)) / column_scale(np.nanvar(y, axis=0))).astype(np.float32)
    turn = np.argsort(np.argsort(-np.abs(x.T @ y), axis=0), axis=0).min(axis=1)
    genes = np.sort(np.argsort(turn, kind="stable")[: max(1, len(x) // _CELLS_FOR_EACH_GENE)])
    genes = genes[x.any(axis=0)[genes]]
    x = x if len(genes) == x.shape[1] else x[:, genes]
    root = linalg.cholesky((x.T @ x).astype(float) / len(x) + 1e-4 * np.eye(len(genes)), check_finite=False)
    inverse_root = linalg.lapack.dtrtri(root)[0] if len(genes) else root
    # Filling a response's gaps with its fitted values, over and over, gives its regression on its own cells.
    for _ in range(1 if is_known.all() else 20):
        coef = inverse_root @ (inverse_root.T @ (x.T @ y / len(x)))
        fitted = x @ coef.astype(np.float32)
        y = np.where(is_known, y, fitted + np.mean(y - fitted, axis=0))
    freedom = np.maximum(is_known.sum(axis=0) - len(genes), 1)
    residual = np.maximum(np.var(y - fitted, axis=0) * len(x) / freedom, 1e-8)
    own_variance = len(x) / (len(x) - len(genes)) / np.einsum("ij,ij->i", inverse_root, inverse_root)
    t = coef * np.sqrt(own_variance[:, None] * freedom / residual)
    return [
        _Regression(genes, coef[:, r] / scale[genes], t[:, r], float(residual[r]), int(freedom[r]))
        for r in range(y.shape[1])
    ]


def rounds(y: np.ndarray, is_audited: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cells to audit, and the responses that at least half of them have, until every response has had its turn."""
    is_known = ~np.isnan(y)
    n_known = is_known.sum(axis=0)
    pending = np.flatnonzero(is_audited & (n_known >= _FEWEST_CELLS))
    while len(pending):
        cells = np.flatnonzero(is_known[:, pending[n_known[pending].argmax()]])
        cells = cells[evenly_spaced(len(cells), _AUDITED_CELLS)]
        is_covered = is_known[np.ix_(cells, pending)].mean(axis=0) >= 0.5
        yield cells, pending[is_covered]
        pending = pending[~is_covered]


def _usual_views(values: np.ndarray, normaliser: Normaliser) -> Iterator[np.ndarray]:
    """What a score or an embedding may have been computed from. For counts, that is often logs per 10,000."""
    yield values
    if normaliser.stored.curve == "counts" and normaliser.target_depth is not None:
        yield np.log1p(np.expm1(values) * np.float32(1e4 / np.median(normaliser.target_depth)))


def _shares_a_total(fit: _Regression) -> bool:
    """Whether the response falls as many genes rise, the rest held fixed, and rises with hardly any."""
    n_falling, n_rising = (fit.t < -2.5).sum(), (fit.t > 2.5).sum()
    is_one_sided = n_falling >= 3 if n_rising == 0 else n_falling >= max(4 * n_rising, 15)
    # The squared partial correlations that are negative, less the others: 0.1 in real screens, and 1 to 100 in a leak.
    return bool(is_one_sided and -np.sign(fit.t) @ (fit.t**2 / (fit.t**2 + fit.freedom)) > 0.3)


def refuse_shared_total(x: np.ndarray, y: np.ndarray, responses: np.ndarray) -> None:
    """For genes on an unknown scale: refuse a constant weighted sum, of the values, their squares or exponentials."""
    views = [(x, y), (x**2, y**2)]
    x, y = x - x.mean(axis=0), y - np.nanmean(y, axis=0)
    views += [(np.exp(np.clip(slope * x, -8, 8)), np.exp(np.clip(slope * y, -8, 8))) for slope in (0.6, 1)]
    for view in views:
        if (is_shared := np.array([_shares_a_total(fit) for fit in _regressions(*view)])).any():
            raise ValueError(
                f"The other genes give {listing(responses[is_shared])} away: the cells were normalised or centred with "
                "it, in a way that cannot be undone, as with Pearson residuals, centred logs or `regress_out`. "
                "Fit on the counts or on their normalised logs, with `layer=`; or vouch for them with transform='none'."
            )


def _own_genes(fit: _Regression, *, is_sequencing: bool) -> np.ndarray:
    """The genes that a score was computed from, if it was."""
    if not (is_clear := np.abs(fit.t) > 5).any():
        return fit.genes[:0]
    is_own = is_clear & (np.abs(fit.coef) > 0.5 * np.abs(fit.coef[np.abs(fit.t).argmax()]))
    n_own, unevenness = is_own.sum(), fit.coef[is_own].std() / max(abs(fit.coef[is_own].mean()), 1e-300)
    if is_sequencing:  # an even average of several genes needs less proof
        needed = 4.0 if n_own >= 3 and unevenness < 0.3 else 25
    else:  # values without sampling noise can be a cause of the response, and determine it
        needed = 1000 if n_own >= 2 and unevenness < 0.01 else np.inf
    return fit.genes[is_own & (fit.carried_noise > needed)]


def refuse_scores(x: np.ndarray, y: np.ndarray, responses: np.ndarray, predictors: Normaliser, survey: Survey) -> None:
    """Refuse a response that follows some genes' very noise, as only a sum of their values does."""
    for view in _usual_views(x, predictors):
        for name, fit in zip(responses, _regressions(view, y), strict=True):
            if len(own := _own_genes(fit, is_sequencing=survey.is_sequencing)):
                raise ValueError(
                    f"The response {name!r} was computed from the predictors {listing(predictors.symbols[own], 50)}, "
                    "so predicting it from them would say nothing. Leave its genes out with `exclude=`, or vouch for "
                    "it with transform='none'."
                )


def _embedded_error(key: str, responses: Iterable[str], advice: str = "") -> ValueError:
    return ValueError(
        f"obsm[{key!r}] was computed with {listing(responses)} among its genes, and gives the response away. "
        "Compute it without, or leave `obsm` out to predict from the genes." + advice
    )


def refuse_components_of(screen: Screen, key: str, columns: dict[str, int]) -> None:
    """Scanpy keeps the loadings of its PCA, which say for certain whether these responses went into it."""
    if (loadings := screen.adata.varm.get("PCs" if key == "X_pca" else key)) is not None:
        is_used = np.count_nonzero(np.asarray(loadings), axis=1) > 0
        if used := [name for name, column in columns.items() if is_used[column]]:
            raise _embedded_error(key, used)


def refuse_embedded(
    embedding: np.ndarray, genes: np.ndarray, y: np.ndarray, responses: np.ndarray, normaliser: Normaliser, key: str
) -> None:
    """Refuse an embedding that knows a gene's own noise: most of what the other `genes` leave unexplained."""
    for others, own in zip(_usual_views(genes, normaliser), _usual_views(y, normaliser), strict=True):
        fits = zip(responses, _regressions(others, own), _regressions(np.hstack([embedding, others]), own), strict=True)
        if known := [name for name, before, after in fits if after.residual_variance < 0.5 * before.residual_variance]:
            raise _embedded_error(key, known, " If it was not, vouch for it with transform='none'.")
