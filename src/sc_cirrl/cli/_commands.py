"""The `sc-cirrl` command: arguments, then calls to the public functions."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter

from sc_cirrl import __version__, get, pl, sim, tl
from sc_cirrl._store._slots import model_keys, result_keys
from sc_cirrl._utils._messages import logger
from sc_cirrl.cli._open import opened
from sc_cirrl.cli._output import add_comparison, check_destination, describe_models, write_results

app = App(
    name="sc-cirrl",
    help="Predict a cell's response under perturbations that the model has never seen.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
Names = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]


def _given(arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(arguments).items() if value is not None}


@Parameter(name="*", group="Where things are")
@dataclass(kw_only=True)
class Locations:
    """Where things are in a screen.

    Parameters
    ----------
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


@Parameter(name="*", group="The model")
@dataclass(kw_only=True)
class Settings:
    """What to fit.

    Parameters
    ----------
    env_key
        The obs column with each cell's perturbation.
    response
        The genes, obs columns or modality:feature names to predict.
    holdout
        Perturbations that are predicted and never trained on.
    exclude
        Predictors to leave out.
    mask_var
        The boolean var column of possible predictors; "all" for every gene. By default, highly_variable if present.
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

    env_key: str
    response: Annotated[list[str], Parameter(consume_multiple=True, json_list=False)]
    holdout: Names = None
    exclude: Names = None
    mask_var: str | None = None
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
        The folder for the results. It appears only once they are complete.
    overwrite
        Replace earlier results in that folder.
    scheduler
        The address of a dask scheduler to run on.
    """

    out: Path
    overwrite: bool = False
    scheduler: str | None = None

    @contextmanager
    def start(self, *inputs: Path) -> Iterator[tuple[Any, list[str]]]:
        """Yield the dask client, if any, and a list that collects the log for the report."""
        check_destination(self.out, list(inputs), self.overwrite)
        log: list[str] = []
        client = None
        if self.scheduler:
            from distributed import Client

            client = Client(self.scheduler, set_as_default=False)

        def remember(record: logging.LogRecord) -> bool:
            log.append(record.getMessage())
            return True

        logger.addFilter(remember)
        try:
            yield client, log
        finally:
            logger.removeFilter(remember)
            if client:
                client.close()
        print(f"Wrote {self.out}", file=sys.stderr)


@app.command
def fit(screen: Path, /, *, settings: Settings, run: Run, locations: Locations | None = None, n_folds: int = 3) -> None:
    """Fit a model, and write it with its predictions, tables and a report.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    n_folds
        Folds for the comparison with baselines, which uses the held-out perturbations if there are any. 0 skips it.
    """
    arguments = settings.arguments() | (locations or Locations()).arguments()
    with run.start(screen) as (client, log), opened(screen) as data:
        tl.fit(data, **arguments, client=client)
        keys = result_keys(None, list(dict.fromkeys(settings.response)))
        sections, log = describe_models(data, keys), list(log)
        if n_folds:
            try:
                compare = tl.compare if settings.holdout else partial(tl.cross_validate, n_folds=n_folds)
                add_comparison(sections, compare(data, **arguments, client=client))
            except ValueError as reason:  # too few perturbations to compare on is no reason to lose the fit
                sections[0].notes.append(note := f"No comparison with baselines: {reason}")
                logger.warning(note)
        write_results(
            run.out, f"Fit to {screen.name}", sections, log, {"model.h5ad": get.model(data, key=keys).write_h5ad}
        )


@app.command
def predict(
    screen: Path, /, *, model: Path, run: Run, env_key: str | None = None, locations: Locations | None = None
) -> None:
    """Predict new cells, and write the predictions, tables and a report.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    model
        The model.h5ad that fit wrote, or any fitted file.
    env_key
        The obs column with each cell's perturbation, if its name differs from the fit's.
    """
    arguments: dict[str, Any] = (locations or Locations()).arguments() | ({"env_key": env_key} if env_key else {})
    with run.start(screen, model) as (client, log), opened(screen) as data, opened(model) as reference:
        tl.predict(data, reference, **arguments, client=client)
        write_results(run.out, f"Predictions for {screen.name}", describe_models(data, model_keys(reference)), log, {})


@app.command
def cross_validate(
    screen: Path,
    /,
    *,
    settings: Settings,
    run: Run,
    locations: Locations | None = None,
    n_folds: int = 5,
    baselines: Names = None,
) -> None:
    """Score the model against baselines on folds of whole perturbations, and write tables and a report.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    n_folds
        The number of folds.
    baselines
        Further methods: erm, irm, linear_drig or anchor.
    """
    arguments = settings.arguments() | (locations or Locations()).arguments()
    with run.start(screen) as (client, log), opened(screen) as data:
        table = tl.cross_validate(data, **arguments, n_folds=n_folds, baselines=baselines, client=client)
        write_results(run.out, f"Cross-validation on {screen.name}", add_comparison([], table), log, {})
    print(get.verdict(table))


@app.command
def demo(*, out: Path = Path("demo")) -> None:
    """Fit a simulated screen, print the error in each perturbation, and save the plot and a report.

    Parameters
    ----------
    out
        The folder for the results. Those of an earlier demo are replaced.
    """
    adata = sim.screen(n_perturbations=24)
    arguments: dict[str, Any] = {
        "env_key": "target",
        "response": "fitness",
        "holdout": [f"gene{i}" for i in range(16, 24)],
    }
    with Run(out=out, overwrite=(out / "ood_mse.png").exists()).start() as (_, log):
        tl.fit(adata, **arguments)
        sections, log = describe_models(adata, model_keys(adata)), list(log)
        add_comparison(sections, tl.compare(adata, **arguments))
        figure: Any = pl.ood_mse(adata, return_fig=True)
        files = {"model.h5ad": get.model(adata).write_h5ad, "ood_mse.png": partial(figure.savefig, dpi=130)}
        write_results(out, "Demo on a simulated screen", sections, log, files)
        print(get.errors(adata).sort_values(["split", "mse"]).to_string(float_format="{:.3f}".format, na_rep=""))


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A fault in the input gives one line and exit status 1; a wrong argument, status 2."""
    import matplotlib

    matplotlib.use("agg")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that drafts are removed
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except KeyboardInterrupt:
        print("sc-cirrl: stopped", file=sys.stderr)
        return 130
    except (CycloptsError, ValueError, KeyError, OSError, MemoryError, ImportError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error
        print("sc-cirrl: error:", " ".join(str(message).split()) or type(error).__name__, file=sys.stderr)
        return 2 if isinstance(error, CycloptsError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
