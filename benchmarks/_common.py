"""What the benchmarks share: the real screens, timing, and tables."""

import logging
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from joblib import Parallel, delayed, parallel_config
from scipy import sparse

DATA = Path(os.environ.get("SC_CIRRL_SCREENS", Path(__file__).parents[2] / "shared" / "data"))
#: The commit of the previous release, which speed is compared with.
RELEASED = "874fccd"
logging.getLogger("sc_cirrl").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", message=".*(feature names|index).*")


@dataclass(frozen=True)
class Screen:
    """A real screen, normalised once so that every method sees the same values."""

    file: str
    env_key: str
    control: str
    responses: str
    log1p: bool = True
    depth_key: str | None = None
    query: str | None = None

    def read(self) -> ad.AnnData:
        adata = ad.read_h5ad(DATA / self.file)
        if self.query:
            adata = adata[adata.obs.eval(self.query).to_numpy()]
        adata = adata[np.random.default_rng(0).permutation(adata.n_obs)]
        x = np.array(adata.X.toarray() if sparse.issparse(adata.X) else adata.X, np.float32)
        if self.depth_key:
            depth = adata.obs[self.depth_key].to_numpy(np.float32)
            x *= (np.median(depth) / depth)[:, None]
        obs = adata.obs.assign(env=adata.obs[self.env_key].astype(str).replace(self.control, "control"))
        return ad.AnnData(np.log1p(x) if self.log1p else x, obs=obs, var=adata.var[[]])


SCREENS = {
    "RPE1": Screen(
        "replogle2022_rpe1.h5ad",
        "gene",
        "non-targeting",
        "PTMA ACTB RPL7 RPS13 CFL1 TPT1 PKM PFN1 RPL23 EIF1",
        log1p=False,
    ),
    "Ishikawa": Screen("ishikawa2023_ipsc.h5ad", "ko_gene", "control", "UTF1 ID1 ID3 SOX3 CITED2"),
    "Papalexi": Screen(
        "papalexi2021_thp1.h5ad",
        "grna_target",
        "non-targeting",
        "PSMB9 UBE2L6 STAT1 JAK2 TNFRSF14",
        depth_key="response_n_umis",
    ),
    "Sachs": Screen("sachs2005_flow.h5ad", "condition", "cd3_cd28", "raf mek plc pip2 pip3 erk akt pka pkc p38 jnk"),
    "Norman": Screen(
        "originals/norman_mcfaline_perturbench_devel.h5ad",
        "condition",
        "control",
        "HBZ H4C3 HBG2 AVP TOP2A",
        log1p=False,
        query="dataset == 'norman19'",
    ),
    "McFaline": Screen(
        "originals/norman_mcfaline_perturbench_devel.h5ad",
        "condition",
        "control",
        "IGFBP5 HMGA2 FN1 SPARC TIMP3",
        log1p=False,
        query="dataset == 'mcfaline23'",
    ),
    "Frangieh": Screen(
        "frangieh2021_melanoma.h5ad",
        "gene",
        "quiet",
        "STAT1 HLA-E B2M HLA-B SP100",
        depth_key="total_counts",
        query="culture == 'ifn'",
    ),
    "Datlinger": Screen("datlinger2021_jurkat.h5ad", "target", "control", "BACH2 TOX PTPRC", depth_key="ncounts"),
}


@dataclass(frozen=True)
class Task:
    """One response in one fold. The response's own perturbation is among the training cells, never the test cells."""

    screen: str
    response: str
    train: ad.AnnData
    test: ad.AnnData

    def arrays(self, cells: ad.AnnData) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Predictors, response and labels, without the response's own perturbation."""
        keep, is_response = (cells.obs["env"] != self.response).to_numpy(), cells.var_names == self.response
        return cells.X[keep][:, ~is_response], cells.X[keep][:, is_response][:, 0], cells.obs["env"].to_numpy()[keep]

    def errors(self, predictions: dict[str, np.ndarray]) -> pd.DataFrame:
        """Each method's MSE in each test perturbation. NaN predictions are skipped."""
        _, y, env = self.arrays(self.test)
        mse = (pd.DataFrame(predictions).sub(y, axis=0) ** 2).groupby(env).mean()
        return pd.concat({(self.screen, self.response): mse}, names=["screen", "response", "perturbation"])


def tasks(names: list[str], *, seed: int, all_folds: bool = True) -> Iterator[Task]:
    """Three folds of perturbations for each response, or one in rotation. RPE1 keeps the paper's split."""
    for name in names:
        adata = SCREENS[name].read()
        env = adata.obs["env"]
        order = np.random.default_rng(seed).permutation(sorted(set(env) - {"control"}))
        folds = [adata.obs["split"] == "test"] if name == "RPE1" else [env.isin(order[i::3]) for i in range(3)]
        for i, response in enumerate(SCREENS[name].responses.split()):
            for is_test in folds if all_folds else [folds[i % len(folds)]]:
                yield Task(name, response, adata[~is_test].copy(), adata[is_test & (env != response)].copy())


def ratios(by_task: pd.DataFrame, reference: str) -> pd.DataFrame:
    """Methods × screens: the geometric mean over responses of the ratio to `reference`; then that over screens."""
    logs = np.log(by_task.div(by_task[reference], axis=0)).groupby("screen", sort=False).mean().T
    return np.exp(logs.assign(all=logs.mean(axis=1)))


def clocked(function: Callable[..., Any], *arguments: object, **keywords: object) -> tuple[Any, float]:
    """The call's result, and its seconds."""
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def timed(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    return clocked(function, *arguments, **keywords)[1]


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def isolated(function: Callable[..., Any], *arguments: object, released: bool = False) -> Any:
    """Run in a new process, so that its peak memory is its own; if asked, on the previous release's source."""
    with TemporaryDirectory() as folder:
        if released:
            archive = subprocess.check_output(["git", "archive", f"{RELEASED}:src"], cwd=Path(__file__).parents[1])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with patch.object(sys, "path", [folder, *sys.path]), ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()


def show(title: str, table: pd.DataFrame, digits: int = 3) -> None:
    print(f"\n{title}\n\n{table.round(digits).to_markdown()}", flush=True)


def judge(targets: dict[str, bool]) -> None:
    """Print each target, and exit with status 1 if any is missed."""
    print("\n" + "\n".join(f"{'met' if is_met else 'MISSED'}: {name}" for name, is_met in targets.items()))
    raise SystemExit(not all(targets.values()))


def in_parallel(function: Callable[[Any], Any], cases: Iterable[Any]) -> list[Any]:
    """One process of one thread for each core."""
    with parallel_config("loky", inner_max_num_threads=1):
        return Parallel(-1, max_nbytes=None)(delayed(_quietly)(function, case) for case in cases)


def _quietly(function: Callable[[Any], Any], case: Any) -> Any:
    """Being defined here makes a worker import this module, and so silence the log."""
    return function(case)
