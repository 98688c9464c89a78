"""The options that the commands share. The text under each is its `--help`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

Names = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]


def given(options: Any) -> dict[str, Any]:
    """The options that the user set, as arguments of the public functions."""
    arguments = {name: value for name, value in asdict(options).items() if value is not None} if options else {}
    if len(arguments.get("batch_key", ())) == 1:
        arguments["batch_key"] = arguments["batch_key"][0]
    return arguments | {
        name: None for name, word in (("layer", "X"), ("mask_var", "all")) if arguments.get(name) == word
    }


@Parameter(name="*", group="Where things are")
@dataclass(kw_only=True)
class Whereabouts:
    """Where things are in a screen."""

    env_key: str | None = None
    """The obs column with each cell's perturbation. A fit needs this or --guides."""
    control: Names = None
    """The controls' labels. By default, the one usual spelling present."""
    ignore: Names = None
    """Labels that are not perturbations."""
    target_key: str | None = None
    """The obs column with each guide's target."""
    batch_key: Names = None
    """The obs columns with batches, such as plate and donor."""
    depth_key: str | None = None
    """The obs column with each cell's depth."""
    gene_symbols: str | None = None
    """The var column with gene symbols."""
    layer: str | None = None
    """Read this layer instead of X; "X" names X itself."""
    obsm: str | None = None
    """Predict from this obsm entry instead of from genes."""
    modality: str | None = None
    """The modality of an h5mu file with the genes."""


@Parameter(name="*", group="Labels from guide calls")
@dataclass(kw_only=True)
class GuideCalls:
    """Where a cells × guides matrix of calls is, for a screen that has no column of labels."""

    guides: str | None = None
    """The modality, obsm entry or feature type with the calls, as 0 and 1."""
    guide_layer: str | None = None
    """The layer with the calls, if they are not in X."""
    guide_targets: str | None = None
    """The guides' var column with their targets."""


@Parameter(name="*", group="The design of the screen")
@dataclass(kw_only=True)
class Contrasts:
    """How perturbed cells are compared with the controls."""

    by: Literal["label", "target"] | None = None
    """A row for each label, or for each target from all cells that carry it: the default if most labels are rare."""
    groupby: str | None = None
    """The obs column with cell lines or cultures. Each gets its own effects, with a test of whether they differ."""
    replicate_key: str | None = None
    """The obs column with wells or donors, whose spread enters the error."""


@Parameter(name="*", group="The model")
@dataclass(kw_only=True)
class Settings:
    """What to fit."""

    response: Names = None
    """What to predict: genes, obs columns, modality:feature names, or a whole obsm entry or modality."""
    holdout: Names = None
    """Perturbations that are predicted and never trained on."""
    exclude: Names = None
    """Genes not to predict from."""
    mask_var: str | None = None
    """The boolean var column of genes to predict from, or "all". By default, highly_variable if present."""
    mask_obs: str | None = None
    """The boolean obs column of cells to fit. The others are only predicted."""
    sep: str | None = None
    """The separator in combinations such as A+B."""
    transform: Literal["auto", "none", "log1p", "log_normalize"] | None = None
    """By default, counts are depth-normalised and logged."""
    objective: Literal["auto", "paper"] | None = None
    """By default auto; paper is the method as published."""
    gamma: float | None = None
    """How strong a shift to guard against. By default it is chosen."""
    n_latent: int | None = None
    """The number of programs. By default it is chosen."""
    min_cells: int | None = None
    """Smaller perturbations are not trained on (10)."""
    max_cells: int | None = None
    """The most cells to train on (100,000)."""
    rng: int | None = None
    """The seed (0)."""
    device: str | None = None
    """A torch device (auto)."""


@Parameter(name="*", group="The run")
@dataclass(kw_only=True)
class Run:
    """Where to work and write."""

    out: Path
    """The folder for the results. They are moved in once they are complete, and its other files stay."""
    overwrite: bool = False
    """Replace earlier results in that folder."""
    scheduler: str | None = None
    """The address of a dask scheduler to run on."""
