"""Choosing how to normalise the predictors and the gene responses, so that no response counts towards a depth."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._genes import Columns, other_genes
from sc_cirrl._data._selection import Selection
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._values._reader import Panel, Reader
from sc_cirrl._data._values._survey import Survey, survey_size
from sc_cirrl._data._values._transform import LOG, UNKNOWN, Scale, Transform
from sc_cirrl._utils._messages import listing, logger

#: The share of a response's variance that the predictors' total may give away.
_TOLERATED_LEAK = 0.03
#: The same where the leak cannot be closed, and the price of a false alarm is a refusal.
_CERTAIN_LEAK = 0.2


def leaked_share(others: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """The share of each response's variance that the sum of the other genes gives away.

    If others + response + unseen is constant, that share is var(response) / var(others), and it is also the share by
    which adding the response steadies the others' sum. Without such a total, adding a gene makes the sum vary more.
    """
    variance = max(others.var(), 1e-300)
    return np.minimum(responses.var(axis=0) / variance, 1 - (others[:, None] + responses).var(axis=0) / variance)


@dataclass(frozen=True)
class Normaliser:
    """Makes readers for one matrix, from a survey of its training cells."""

    matrix: Matrix
    columns: Columns
    cells: Annotations
    survey: Survey
    selection: Selection
    #: The columns of the gene responses.
    responses: np.ndarray

    @classmethod
    def of(
        cls,
        matrix: Matrix,
        columns: Columns,
        cells: Annotations,
        selection: Selection,
        responses: np.ndarray,
        *,
        are_genes: bool,
    ) -> "Normaliser":
        few = cells.thinned(survey_size(matrix.n_columns))
        survey = Survey.of(few, matrix.read(few), columns.is_gene & are_genes)
        return cls(matrix, columns, cells, survey, selection, responses)

    @property
    def divides_by_depth(self) -> bool:
        name = self.selection.transform
        return name == "log_normalize" or (name == "auto" and self.survey.scale.curve == "counts")

    def _leak(self, others: np.ndarray, depth: np.ndarray | float = 1.0) -> np.ndarray:
        linear, per_cell = self.survey.linear, np.reshape(depth, (-1, 1))
        total = linear.take(others, axis=1).sum(axis=1, dtype=float) / depth
        responses = linear[:, self.responses] / per_cell
        # Responses hide each other only in part: what their sum gives away counts for all of them.
        return np.maximum(leaked_share(total, responses), leaked_share(total, responses.sum(axis=1, keepdims=True)))

    def _is_downsampled(self, others: np.ndarray) -> bool:
        """Downsampling gives all but the shallow cells exactly one total, or nearly one once genes are dropped."""
        without = self.survey.linear.take(others, axis=1).sum(axis=1, dtype=float)
        totals = without + self.survey.linear[:, self.responses].sum(axis=1)
        n_tied, n_tied_without = (np.unique(sums, return_counts=True)[1].max() for sums in (totals, without))
        is_nearly_one = totals.std() < 0.15 * totals.mean() and self._leak(others).max() > _CERTAIN_LEAK
        return bool(is_nearly_one or n_tied > max(0.2 * len(totals), 1.5 * n_tied_without, 20))

    def _refuse_downsampled(self, others: np.ndarray) -> None:
        """Normalising again would not hide a constant total of counts, as their sum shows in the values themselves."""
        if self._is_downsampled(others):
            raise ValueError(
                f"Cells were downsampled to a total that includes {listing(self.columns.symbols[self.responses])}, so "
                "the other genes give the response away. Fit on the original counts, with `layer=`."
            )

    def _scaled_to_median(self, reader: Reader, stored: Scale, output: Scale, *, by_key: bool = False) -> Reader:
        reader = replace(reader, transform=Transform(stored, output, 1.0, by_key))
        depth = self.cells.depth if by_key else np.concatenate(list(self.matrix.map(reader.depth, self.cells)))
        median = float(np.float32(np.median(depth[depth > 0]))) if (depth > 0).any() else 1.0
        return replace(reader, transform=replace(reader.transform, target_sum=median))

    def _trusts_depth_key(self, others: np.ndarray) -> bool:
        if self.selection.depth_key is None:
            return False
        if not self.divides_by_depth:
            raise ValueError(
                f"`depth_key` does not apply: the data are {self.survey.scale}, and only counts are divided by depth. "
                "Leave it out, or pass transform='log_normalize'."
            )
        # Where it is little more than the sum of these genes and the response, it would give the response away.
        return not len(self.responses) or self._leak(others, self.survey.cells.depth).max() <= _TOLERATED_LEAK

    def _by_name(self, columns: np.ndarray, depth_columns: np.ndarray) -> Reader:
        """The reader that `transform=` asks for, or that counts get. Other values stay as they are."""
        scale, name = self.survey.scale, self.selection.transform
        reader = Reader(self.columns.ids, columns, depth_columns, Transform(scale, scale))
        by_key = self._trusts_depth_key(depth_columns)
        straight = scale if scale.is_straight else UNKNOWN
        if self.divides_by_depth:
            return self._scaled_to_median(reader, straight, LOG, by_key=by_key)
        if name == "log1p":
            return replace(reader, transform=Transform(straight, LOG))
        return reader

    def _has_response_in_total(self, others: np.ndarray) -> bool:
        # The spreads of a few scaled genes are rough, which would hide a constant total from the test.
        is_hidden = self.survey.scale.floor is not None and self.survey.is_normalised
        return len(self.responses) > 0 and (is_hidden or self._leak(others).max() > _TOLERATED_LEAK)

    def predictors(self, candidates: np.ndarray) -> Reader:
        """Values that were normalised with a response in the total are normalised again, among the candidates."""
        reader, scale, name = self._by_name(candidates, candidates), self.survey.scale, self.selection.transform
        if scale.curve == "counts" and len(self.responses) and name != "none":
            self._refuse_downsampled(candidates)
        if scale.curve in ("counts", "unknown") or not (name == "auto" or (name == "log1p" and scale.is_straight)):
            return reader
        output = LOG if name == "log1p" else Scale(scale.curve, scale.slope)
        if self._has_response_in_total(candidates):
            logger.info(
                "Cells were normalised with the response in their total. Renormalising the predictors without it."
            )
            return self._scaled_to_median(reader, scale, output)
        return replace(reader, transform=Transform(scale, output))

    def gene_responses(self) -> Reader:
        """Their depth is that of all other genes, so that it does not depend on which are predictors."""
        others = np.flatnonzero(other_genes(self.columns, list(self.responses)))
        return self._by_name(self.responses, others)

    def panel(self, reader: Reader) -> Panel:
        return Panel.of(reader, self.columns, self.survey)
