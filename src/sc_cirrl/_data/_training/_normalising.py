"""Choosing how to normalise the predictors and the gene responses, so that no response counts towards a depth."""

from dataclasses import dataclass, replace

import numpy as np

from sc_cirrl._data._annotations import Annotations
from sc_cirrl._data._genes import Columns, other_genes
from sc_cirrl._data._selection import Selection
from sc_cirrl._data._storage._matrix import Matrix
from sc_cirrl._data._training._totals import Totals
from sc_cirrl._data._values._reader import Panel, Reader
from sc_cirrl._data._values._survey import Survey, survey_size
from sc_cirrl._data._values._transform import LOG, UNKNOWN, Scale, Transform
from sc_cirrl._utils._messages import listing, logger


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

    def _refuse_open_leak(self, candidates: np.ndarray) -> None:
        """Normalising again cannot hide a constant total of counts, nor one on an unknown scale."""
        totals, curve = Totals(self.survey, candidates, self.responses), self.survey.scale.curve
        if totals.are_downsampled() if curve == "counts" else totals.are_centred():
            raise ValueError(
                f"Cells were {'downsampled' if curve == 'counts' else 'centred or normalised'} to a total that "
                f"includes {listing(self.columns.symbols[self.responses])}, so the other genes give the response away. "
                "Fit on the original counts, with `layer=`."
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
        return not len(self.responses) or not Totals(self.survey, others, self.responses).leak_by(
            self.survey.cells.depth
        )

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

    def predictors(self, candidates: np.ndarray) -> Reader:
        """Values that were normalised with a response in the total are normalised again, among the candidates."""
        reader, scale, name = self._by_name(candidates, candidates), self.survey.scale, self.selection.transform
        if scale.curve in ("counts", "unknown") and len(self.responses) and name != "none":
            self._refuse_open_leak(candidates)
        if scale.curve in ("counts", "unknown") or not (name == "auto" or (name == "log1p" and scale.is_straight)):
            return reader
        output = LOG if name == "log1p" else Scale(scale.curve, scale.slope)
        if len(self.responses) and Totals(self.survey, candidates, self.responses).leak():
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
