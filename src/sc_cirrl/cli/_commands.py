"""The commands, each a few calls to the public functions; what surrounds them; and how a fault becomes a status."""

import logging
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from cyclopts import App, CycloptsError, Parameter

from sc_cirrl import __version__, get, pl, pp, sim, tl
from sc_cirrl._utils._messages import logger, suggestion
from sc_cirrl.cli._arguments import Contrasts, GuideCalls, Names, Run, Settings, Whereabouts, given
from sc_cirrl.cli._destination import destination
from sc_cirrl.cli._open import opened
from sc_cirrl.cli._report import Report
from sc_cirrl.cli._results import FILES, MODEL_FILES, Findings, append_table, flat, reason, write_findings

KEY = "cirrl"
_FIT_FOLDS = 3
#: Baselines are trained for one response at a time, so for more than this many they would dwarf the fit.
_FEW_RESPONSES = 5
_DEMO_TITLE = "Demo on a simulated screen"

app = App(
    name="sc-cirrl",
    help="Find what each perturbation of a screen does to the genes, and predict what was not measured.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)


@dataclass
class _Session:
    """A command fills this in, and may put files of its own in `folder`."""

    folder: Path
    client: Any = None
    findings: list[Findings] = field(default_factory=list)
    comparison: pd.DataFrame | None = None


@contextmanager
def _session(
    title: str, run: Run, inputs: Collection[Path], *, names: Collection[str] = FILES, quiet: bool = False
) -> Iterator[_Session]:
    """Start a command, and write what it found. With `quiet`, the log goes to the report alone."""
    log: list[str] = []

    def remember(record: logging.LogRecord) -> bool:
        log.append(record.getMessage())
        return not quiet

    with ExitStack() as borrowed:
        logger.addFilter(remember)
        borrowed.callback(logger.removeFilter, remember)
        with destination(run.out, names, inputs, run.overwrite) as folder:
            work = _Session(folder)
            if run.scheduler:
                from distributed import Client

                work.client = borrowed.enter_context(closing(Client(run.scheduler, set_as_default=False)))
            yield work
            if work.findings:
                write_findings(work.findings, folder)
            if (table := work.comparison) is not None:
                append_table(table, folder / "comparison.csv")
                append_table(flat(get.summary(table), list(table["response"].unique())), folder / "summary.csv")
            report = Report(title, work.findings, table, sorted(path.name for path in folder.iterdir()), log)
            report.write(folder / "report.html")
        # Only now, with the model and the tables in place, can a plot that exhausts the memory cost nothing.
        report.add_plots(run.out / "report.html")
    print(f"Wrote {run.out / 'report.html'} and its tables", file=sys.stderr)


def _locate(data: Any, locations: Whereabouts | None, calls: GuideCalls | None) -> dict[str, Any]:
    """The arguments that say where things are, after labelling the cells from their guide calls if asked to."""
    arguments = given(locations)
    if calls is None:
        return arguments
    if "env_key" in arguments or "target_key" in arguments:
        raise ValueError("Labels come from --env-key and --target-key, or from guide calls; not from both.")
    control = arguments.pop("control", None)  # it names guides or targets; their cells get a usual spelling
    pp.label_cells(data, guides=calls.guides, layer=calls.guide_layer, target_key=calls.guide_targets, control=control)
    return arguments | {"env_key": "perturbation"}


def _fit_arguments(
    data: Any, settings: Settings | None, locations: Whereabouts | None, calls: GuideCalls | None
) -> dict:
    if calls and given(settings).get("sep", "+") != "+":
        raise ValueError("Labels from guide calls are joined by '+'. Leave out --sep.")
    arguments = given(settings) | _locate(data, locations, calls) | ({"sep": "+"} if calls else {})
    if "env_key" not in arguments:
        raise ValueError("Name the obs column of perturbations with --env-key, or the guide calls with --guides.")
    return arguments


def _checked(data: Any, contrasts: Contrasts | None) -> dict[str, Any]:
    """These are used only after the fit, which a misspelt column should not have to wait for."""
    columns = [name for part in (data, *getattr(data, "mod", {}).values()) for name in part.obs]
    for option, name in given(contrasts).items():
        if option != "by" and name not in columns:
            raise ValueError(f"--{option.replace('_', '-')} {name} is no column of obs. {suggestion(name, columns)}")
    return given(contrasts)


def _fit_and_compare(data: Any, arguments: dict[str, Any], n_folds: int | None) -> pd.DataFrame | None:
    """Fit, and return the comparison with baselines if there is one. A comparison that fails does not lose the fit."""
    is_compared = "response" in arguments and n_folds != 0
    is_one_fit = is_compared and "holdout" in arguments
    if not is_one_fit:
        tl.fit(data, **arguments)
    try:
        if is_one_fit:
            return tl.compare(data, **arguments, key_added=KEY)
        if is_compared and n_folds is None and len(get.responses(data, key=KEY)) > _FEW_RESPONSES:
            logger.info("Baselines are slow for this many responses. Pass --n-folds to compare with them.")
        elif is_compared:
            return tl.cross_validate(data, **arguments, n_folds=n_folds or _FIT_FOLDS)
    except (ValueError, MemoryError) as error:
        if is_one_fit:
            tl.fit(data, **arguments)  # a fault in the input is raised again here
        logger.warning(f"No comparison with baselines: {reason(error)}")
    return None


@app.command
def fit(
    screen: Path,
    /,
    *,
    run: Run,
    settings: Settings | None = None,
    locations: Whereabouts | None = None,
    calls: GuideCalls | None = None,
    contrasts: Contrasts | None = None,
    n_folds: int | None = None,
) -> None:
    """Fit a screen. Write its fold changes, programs and escaped cells or, with --response, the effects on that.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    n_folds
        Folds for the comparison with baselines, which uses the held-out perturbations if there are any. 0 skips it.
        By default 3, or 0 for more than five responses.
    """
    if n_folds is not None and n_folds != 0 and n_folds < 2:
        raise ValueError("--n-folds must be 2 or more, or 0 to skip the comparison.")
    with ExitStack() as files, _session(f"Fit to {screen.name}", run, [screen]) as work:
        data = files.enter_context(opened(screen))
        arguments, design = _fit_arguments(data, settings, locations, calls), _checked(data, contrasts)
        work.comparison = _fit_and_compare(data, arguments | {"client": work.client}, n_folds)
        get.model(data, key=KEY).write_h5ad(work.folder / "model.h5ad")
        work.findings = [Findings.of(data, KEY, design, work.client)]


@app.command
def predict(
    screen: Path,
    /,
    *,
    model: Path,
    run: Run,
    key: str | None = None,
    locations: Whereabouts | None = None,
    calls: GuideCalls | None = None,
    contrasts: Contrasts | None = None,
) -> None:
    """Apply a model to another screen, and write the same tables and report as fit does.

    Parameters
    ----------
    screen
        An h5ad, zarr or h5mu file. It is only read.
    model
        The model.h5ad that fit wrote, or any fitted file.
    key
        The model to apply, if the file has several. By default, all.
    """
    names = FILES - MODEL_FILES if model.resolve() == (run.out / "model.h5ad").resolve() else FILES
    with ExitStack() as files, _session(f"Predictions for {screen.name}", run, [screen, model], names=names) as work:
        data, reference = files.enter_context(opened(screen)), get.model(files.enter_context(opened(model)), key=key)
        design = _checked(data, contrasts)
        tl.predict(data, reference, **_locate(data, locations, calls), client=work.client)
        work.findings = [Findings.of(data, name, design, work.client) for name in reference.uns]


@app.command
def cross_validate(
    screen: Path,
    /,
    *,
    settings: Settings | None = None,
    run: Run,
    locations: Whereabouts | None = None,
    calls: GuideCalls | None = None,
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
    if not (settings and settings.response):
        raise ValueError("Name what to score with --response.")
    with _session(f"Cross-validation on {screen.name}", run, [screen]) as work, opened(screen) as data:
        arguments = _fit_arguments(data, settings, locations, calls) | {"client": work.client}
        work.comparison = tl.cross_validate(data, **arguments, n_folds=n_folds, baselines=baselines)
    print(get.verdict(work.comparison))


@app.command
def demo(*, out: Path = Path("demo"), overwrite: bool = False) -> None:
    """Fit a simulated screen, print the effects of unseen perturbations beside the truth, and save a report.

    Parameters
    ----------
    out
        The folder for the results. Those of an earlier demo are replaced.
    overwrite
        Replace other results too.
    """
    report, held_out = out / "report.html", [f"gene{i}" for i in range(16, 24)]
    is_demo = report.is_file() and f"<title>{_DEMO_TITLE}</title>".encode() in report.read_bytes()
    names = FILES | {"effects.png", "ood_mse.png"}
    with _session(_DEMO_TITLE, Run(out=out, overwrite=overwrite or is_demo), [], names=names, quiet=True) as work:
        adata = sim.screen(n_perturbations=24)
        work.comparison = tl.compare(adata, env_key="target", response="fitness", holdout=held_out, key_added=KEY)
        get.model(adata).write_h5ad(work.folder / "model.h5ad")
        blind = adata[adata.obs["target"].isin([*held_out, "non-targeting"])].copy()
        del blind.obs["fitness"]
        tl.predict(blind, adata)
        work.findings = [Findings.of(adata, KEY, {})]
        work.findings[0].tables["effects"] = effects = tl.effects(blind)
        figures: list[Any] = [pl.effects(effects, return_fig=True), pl.ood_mse(adata, return_fig=True)]
        for name, figure in zip(("effects.png", "ood_mse.png"), figures, strict=True):
            figure.savefig(work.folder / name, dpi=130)
    table = effects.set_index("perturbation").sort_values("effect")[["effect", "effect_low", "effect_high"]]
    table = table.set_axis(["predicted", "90% from", "to"], axis=1).assign(true=adata.uns["true_effects"]["fitness"])
    print(f"\nEffects on fitness of {len(table)} perturbations that were never trained on, from their genes alone:\n")
    print(table.rename_axis(None).to_string(float_format="{:.2f}".format, col_space=9))


def run_command(arguments: list[str] | None) -> int:
    import matplotlib

    matplotlib.use("agg")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that drafts are removed
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except KeyboardInterrupt:
        print("sc-cirrl: stopped", file=sys.stderr)
        return 130
    except (CycloptsError, ValueError, KeyError, OSError, MemoryError, ImportError) as error:
        print("sc-cirrl: error:", reason(error), file=sys.stderr)
        return 2 if isinstance(error, CycloptsError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
