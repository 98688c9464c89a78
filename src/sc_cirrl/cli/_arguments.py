"""The options that the commands share. Their docstrings are the text of `--help`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

Names = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]


def _given(arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(arguments).items() if value is not None}


@Parameter(name="*", group="Where things are")
@dataclass(kw_only=True)
class Locations:
    """Where things are in a screen.

    Parameters
    ----------
    env_key
        The obs column with each cell's perturbation. A fit needs this or --guides.
    control
        The controls' labels. By default, the one usual spelling present.
    ignore
        Labels that are not perturbations.
    target_key
        The obs column with each guide's target.
    batch_key
        The obs column with batches.
    depth_key
        The obs column with each cell's depth.
    gene_symbols
        The var column with gene symbols.
    layer
        Read this layer instead of X; "X" names X itself.
    obsm
        Predict from this obsm entry instead of from genes.
    modality
        The modality of an h5mu file with the predictors.
    """

    env_key: str | None = None
    control: Names = None
    ignore: Names = None
    target_key: str | None = None
    batch_key: str | None = None
    depth_key: str | None = None
    gene_symbols: str | None = None
    layer: str | None = None
    obsm: str | None = None
    modality: str | None = None

    def arguments(self) -> dict[str, Any]:
        return _given(self) | ({"layer": None} if self.layer == "X" else {})


@Parameter(name="*", group="Labels from guide calls")
@dataclass(kw_only=True)
class GuideCalls:
    """Where a cells × guides matrix of calls is, for a screen that has no column of labels.

    Parameters
    ----------
    guides
        The modality, obsm entry or feature type with the calls, as 0 and 1.
    guide_layer
        The layer with the calls, if they are not in X.
    guide_targets
        The guides' var column with their targets.
    """

    guides: str | None = None
    guide_layer: str | None = None
    guide_targets: str | None = None


@Parameter(name="*", group="The model")
@dataclass(kw_only=True)
class Settings:
    """What to fit.

    Parameters
    ----------
    response
        What to predict: genes, obs columns, modality:feature names, or a whole obsm entry or modality. With none,
        only the latents and the map of perturbations are learnt.
    holdout
        Perturbations that are predicted and never trained on.
    exclude
        Predictors to leave out.
    mask_var
        The boolean var column of possible predictors; "all" for every gene. By default, highly_variable if present.
    mask_obs
        The boolean obs column of cells to fit. The others are only predicted.
    sep
        The separator in combinations such as A+B.
    transform
        By default, counts are depth-normalised and logged.
    objective
        By default auto; paper is the method as published.
    gamma
        How strong a shift to guard against. By default it is chosen.
    n_latent
        The number of latents. By default it is chosen.
    min_cells
        Smaller perturbations are only predicted (10).
    max_cells
        The most cells that the encoder trains on (100,000).
    rng
        The seed (0).
    device
        A torch device (auto).
    """

    response: Names = None
    holdout: Names = None
    exclude: Names = None
    mask_var: str | None = None
    mask_obs: str | None = None
    sep: str | None = None
    transform: Literal["auto", "none", "log1p", "log_normalize"] | None = None
    objective: Literal["auto", "paper"] | None = None
    gamma: float | None = None
    n_latent: int | None = None
    min_cells: int | None = None
    max_cells: int | None = None
    rng: int | None = None
    device: str | None = None

    def arguments(self) -> dict[str, Any]:
        return _given(self) | ({"mask_var": None} if self.mask_var == "all" else {})


@Parameter(name="*", group="The run")
@dataclass(kw_only=True)
class Run:
    """Where to work and write.

    Parameters
    ----------
    out
        The folder for the results. They are moved in once they are complete, and its other files stay.
    overwrite
        Replace earlier results in that folder.
    scheduler
        The address of a dask scheduler to run on.
    """

    out: Path
    overwrite: bool = False
    scheduler: str | None = None
