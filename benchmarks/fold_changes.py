"""Fold changes beside the plain difference, three kinds of shrinkage, Wilcoxon's test and PerturbVI.

    python benchmarks/fold_changes.py                           real screens, and a simulated whole transcriptome
    python benchmarks/fold_changes.py perturbvi --peers PYTHON  real screens, beside PerturbVI
    python benchmarks/fold_changes.py speed --peers PYTHON      time beside illico, and peak memory

PYTHON is the interpreter of an environment with `perturbvi`, `illico` and `statsmodels`. On a real screen, each method
sees a few cells of each perturbation and is judged by the others. A target's own gene is not scored.
"""

import argparse
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import numpy as np
import pandas as pd
from _common import DATA, SCREENS, in_parallel, isolated, judge, peak_gb, show, timed
from scipy import sparse, stats

import sc_cirrl

#: Screens with more than 50 genes that the controls express, and with fewer than 20.
WIDE, NARROW = ["Papalexi", "Ishikawa", "Frangieh"], ["RPE1", "Norman", "Datlinger"]
PEERS = ["shrunk", "shrunk by row", "low rank"]
SIZES, N_DRAWS, N_POSING = (25, 100), 4, 4
#: A change is large from this share of the gene's standard deviation among cells.
LARGE = 0.5


@dataclass(frozen=True)
class Rates:
    """Summed counts over summed depth, for each label with the controls first."""

    rate: np.ndarray
    variance: np.ndarray
    n_cells: np.ndarray

    @classmethod
    def of(cls, cells: ad.AnnData) -> "Rates":
        label, depth, x = cells.obs["label"].cat, cells.obs["depth"].to_numpy(float), sparse.csr_array(cells.X)
        members = sparse.csr_array((np.ones(len(depth)), (label.codes, np.arange(len(depth)))))
        members.resize(len(label.categories), len(depth))
        n_cells, total, squared = ((members @ depth**power)[:, None] for power in (0, 1, 2))
        with np.errstate(invalid="ignore"):
            rate = (members @ x).toarray() / total
            squares = (members @ x**2).toarray() - 2 * rate * ((members * depth) @ x).toarray() + rate**2 * squared
            return cls(rate, squares * n_cells / (n_cells - 1) / total**2, n_cells)

    @property
    def sd(self) -> np.ndarray:
        """Of one cell."""
        return np.sqrt(np.average(self.variance * self.n_cells, axis=0, weights=self.n_cells[:, 0]))


def shrunk(z: np.ndarray) -> np.ndarray:
    """Each row's posterior means under its own fitted mixture of centred normals, as in adaptive shrinkage."""
    grid, variances = np.sinh(np.arange(241) / 40), 1 + np.append(0, 2.0 ** np.arange(-6, 16, 1.5))
    bins = np.minimum(np.rint(40 * np.arcsinh(np.abs(z))), 240).astype(int)
    counts = np.array([np.bincount(row, minlength=len(grid)) for row in bins])
    density = stats.norm.pdf(grid[:, None], scale=np.sqrt(variances)) + 1e-200
    weights = np.ones((len(z), len(variances)))
    for _ in range(100):
        weights *= (counts / (weights @ density.T)) @ density / z.shape[1]
    return z * np.take_along_axis((weights * (1 - 1 / variances)) @ density.T / (weights @ density.T), bins, axis=1)


def low_rank(z: np.ndarray) -> np.ndarray:
    """Gavish and Donoho's optimal shrinkage of the singular values, then adaptive shrinkage of what is left."""
    if len(z) > z.shape[1]:
        return low_rank(z.T).T
    values, vectors = np.linalg.eigh(z @ z.T / z.shape[1])
    aspect = len(z) / z.shape[1]
    values = np.maximum(values, (1 + np.sqrt(aspect)) ** 2)
    shared = (vectors * np.sqrt(np.abs((values - aspect - 1) ** 2 - 4 * aspect)) / values) @ (vectors.T @ z)
    return shared + shrunk((z - shared).reshape(1, -1)).reshape(z.shape)


def wilcoxon(cells: ad.AnnData) -> np.ndarray:
    """Rank-sum z-scores of counts over depth against the controls, allowing for the ties at zero."""
    codes, x = cells.obs["label"].cat.codes.to_numpy(), sparse.csc_array(cells.X)
    depth, n, z = cells.obs["depth"].to_numpy(), np.bincount(codes), []
    for start, stop in zip(x.indptr[:-1], x.indptr[1:], strict=True):
        rows = x.indices[start:stop]
        values, code = x.data[start:stop] / depth[rows], codes[rows]
        controls, zeros = np.sort(values[code == 0]), n - np.bincount(code, minlength=len(n))
        below = zeros[0] + (controls.searchsorted(values) + controls.searchsorted(values, "right")) / 2
        wins, both, tied = np.bincount(code, below, len(n)) + zeros * zeros[0] / 2, n + n[0], zeros + zeros[0] + 0.0
        variance = n * n[0] / 12 * (both + 1 - (tied**3 - tied) / both / (both - 1))
        z.append((wins - n * n[0] / 2) / np.sqrt(np.abs(variance) + 1e-9))
    return np.transpose(z)[1:]


def ours(cells: ad.AnnData) -> ad.AnnData:
    cells, are_counts = cells.copy(), cells.uns["are_counts"]
    cells.X = cells.X if are_counts else np.log1p(cells.X)
    sc_cirrl.tl.fit(cells, env_key="label", control="control", sep="+", depth_key="depth" if are_counts else None)
    return sc_cirrl.tl.fold_changes(cells)


def by_peer(python: str, name: str, cells: ad.AnnData) -> np.ndarray:
    with TemporaryDirectory() as folder:
        cells.write_h5ad(path := Path(folder, "cells.h5ad"))
        subprocess.run([python, Path(__file__).with_name("fold_changes_peers.py"), name, path], check=True)
        return np.load(path.with_suffix(".npy"))


def scored(cells: ad.AnnData, true_rate: np.ndarray, true_variance: np.ndarray, python: str | None = None) -> dict:
    """Sums over the pairs of perturbation and gene. Errors are in cells' variances, less the truth's own noise."""
    labels, seen, result = cells.obs["label"].cat.categories[1:], Rates.of(cells), ours(cells)
    result = result[["+".join(sorted(label.split("+"))) for label in labels]]
    is_gene = np.ravel((cells[cells.obs["label"] == "control"].X > 0).sum(axis=0)) >= 10
    sd, base, se = seen.sd[is_gene], seen.rate[0, is_gene], np.sqrt(1 / seen.n_cells[1:] + 1 / seen.n_cells[0])
    is_other = np.array([~cells.var_names[is_gene].isin(label.split("+")) for label in labels])
    truth, noise = (true_rate[1:] - true_rate[0])[:, is_gene] / sd, (true_variance[1:] + true_variance[0])[:, is_gene]
    is_scored, noise = is_other & ~np.isnan(truth), noise / sd**2

    z = (seen.rate[1:, is_gene] - base) / sd / se * is_other
    value, low, high = (
        (2 ** result.to_df(layer).to_numpy()[:, is_gene] - 1) * base / sd for layer in (None, "low", "high")
    )
    peers = shrunk(z.reshape(1, -1)).reshape(z.shape), shrunk(z), low_rank(z)
    estimates = {"plain": z * se, "sc_cirrl": value} | {name: x * se for name, x in zip(PEERS, peers, strict=True)}
    if python:
        estimates["PerturbVI"] = by_peer(python, "perturbvi", cells[:, is_gene].copy()) / sd
    is_large = is_scored & (np.abs(truth) > LARGE) & (truth**2 > 25 * noise)
    sums: dict[tuple[str, str], float] = {}
    for name, estimate in estimates.items():
        errors = (estimate - truth) ** 2 - noise
        sums |= {("all", name): errors[is_scored].sum(), ("large", name): errors[is_large].sum()}

    ranks, is_posing = wilcoxon(cells)[:, is_gene], labels.str.startswith("posing")
    tests = {
        "sc_cirrl": (result.layers["padj"][:, is_gene], value),
        "Wilcoxon": (
            stats.false_discovery_control(2 * stats.norm.sf(np.abs(ranks)), axis=None).reshape(z.shape),
            ranks,
        ),
    }
    for name, (padj, direction) in tests.items():
        is_hit, is_right = (padj < 0.05) & is_scored, direction * truth > 0
        sums |= {("hits", name): is_hit.sum(), ("wrong", name): (is_hit & ~is_right).sum()}
        sums["posing", name] = (padj[is_posing] < 0.05).sum()
    is_covered = (truth - (low + high) / 2) ** 2 <= ((high - low) / 2) ** 2 + stats.norm.ppf(0.95) ** 2 * noise
    for name, among in {"all": is_scored, "hits": is_scored & (tests["sc_cirrl"][0] < 0.05), "large": is_large}.items():
        sums |= {("covered", name): is_covered[among].sum(), ("pairs", name): among.sum()}
    return sums | {("pairs", "posing"): z[is_posing].size}


def read(name: str) -> ad.AnnData:
    """Counts, or the published logs unlogged, with a `label` and a `depth`."""
    screen = SCREENS[name]
    adata = ad.read_h5ad(DATA / screen.file)
    adata = adata[adata.obs.eval(screen.query).to_numpy()] if screen.query else adata
    x = adata.to_df().to_numpy(np.float32)
    depth = adata.obs[screen.depth_key].to_numpy(float) if screen.depth_key else x.sum(axis=1) if screen.log1p else 1.0
    label = adata.obs[screen.env_key].astype(str).replace(screen.control, "control")
    obs, uns = pd.DataFrame({"label": label, "depth": depth}), {"are_counts": screen.log1p}
    return ad.AnnData(x if screen.log1p else np.expm1(x), obs=obs, var=adata.var[[]], uns=uns)[obs["depth"] > 0]


def real_draw(case: tuple[str, int, int, str | None]) -> dict | None:
    """`size` cells of each perturbation and half the controls, some of which pose as perturbations."""
    name, size, seed, python = case
    adata = read(name)
    adata = adata[np.random.default_rng([seed, size, 1]).permutation(adata.n_obs)].copy()
    label = adata.obs["label"].to_numpy(object, copy=True)
    controls = np.flatnonzero(label == "control")
    posing = controls[: size * min(N_POSING, len(controls) // size // 4)]
    label[posing] = [f"posing{i // size}" for i in range(len(posing))]
    sizes = pd.Series(label).value_counts().drop("control")
    kept = sorted(sizes.index[(sizes >= 2 * size) | sizes.index.str.startswith("posing")])
    if len(kept) < 8:
        return None
    is_kept = np.isin(label, ["control", *kept])
    adata = adata[is_kept].copy()
    adata.obs["label"] = pd.Categorical(label[is_kept], ["control", *kept])
    rank, n_controls = adata.obs.groupby("label", observed=True).cumcount(), len(controls) - len(posing)
    is_seen = (rank < np.where(adata.obs["label"] == "control", n_controls // 2, size)).to_numpy()
    rest = Rates.of(ad.AnnData(adata.X[~is_seen], obs=adata.obs[~is_seen]))
    return scored(adata[is_seen].copy(), rest.rate, rest.variance, python)


def simulate(n_perturbations: int, n_each: int, n_genes: int, seed: int = 0) -> tuple[ad.AnnData, np.ndarray]:
    """Overdispersed counts at 15% density, and each label's true rates. A tenth of the cells are controls.

    Half the perturbations move a few of 20 programs that vary among cells, or of 20 pathways that do not, and a few
    genes directly. A quarter of their cells escape. Most others change their own gene alone, and a tenth only pose.
    """
    rng, n_real = np.random.default_rng(seed), n_perturbations * 9 // 10

    def scattered(shape: tuple[int, int], share: float) -> np.ndarray:
        return (rng.laplace(size=shape) * (rng.random(shape) < share)).astype(np.float32)

    programs, pathways = 0.1 * scattered((20, n_genes), 0.1), 0.3 * scattered((20, n_genes), 0.02)
    shifts = scattered((n_perturbations + 1, 40), 0.1).clip(-3, 3) @ np.vstack([programs, pathways])
    shifts += 0.5 * scattered(shifts.shape, 10 / n_genes)
    number = np.arange(len(shifts))
    shifts[(number % 2 == 0) | (number > n_real)] = 0
    targets = np.arange(min(n_real, n_genes))
    shifts[targets + 1, targets] = np.log(0.1)
    shifts, base = shifts.clip(-3, 3), rng.normal(-2.6, 1.5, n_genes).astype(np.float32)

    codes = rng.permutation(np.append(number[1:].repeat(n_each), np.zeros(n_perturbations * n_each // 9, int)))
    depth, blocks, noise_sd = rng.lognormal(0, 0.35, len(codes)).astype(np.float32), [], 0.5
    for rows in np.array_split(np.arange(len(codes)), len(codes) // 500):
        rate = rng.standard_normal((len(rows), 20), np.float32) @ programs + base
        rate += shifts[codes[rows] * (rng.random(len(rows)) > 0.25)] + noise_sd * rng.standard_normal(
            rate.shape, np.float32
        )
        # A Poisson count is 0 unless its first arrival comes in time, so only the others need a full draw.
        block = sparse.csr_matrix(
            np.maximum(np.exp(rate) * depth[rows, None] - rng.standard_exponential(rate.shape, np.float32), 0)
        )
        block.data[:] = 1 + rng.poisson(block.data)
        blocks.append(block)
    labels = ["control", *(f"gene{i}" if i < n_real else f"posing{i}" for i in range(n_perturbations))]
    obs = pd.DataFrame({"label": pd.Categorical.from_codes(codes, labels), "depth": depth}).rename(index=str)
    var = pd.DataFrame(index=[f"gene{i}" for i in range(n_genes)])
    true_rate = np.exp(base + ((programs**2).sum(axis=0) + noise_sd**2) / 2) * (0.25 + 0.75 * np.exp(shifts))
    return ad.AnnData(sparse.vstack(blocks, "csr"), obs=obs, var=var, uns={"are_counts": True}), true_rate


def real_screens(names: list[str], n_draws: int, python: str | None = None) -> pd.DataFrame:
    cases = [(name, size, seed, python) for name in names for size in SIZES for seed in range(n_draws)]
    draws = {case[:3]: pd.Series(sums) for case, sums in zip(cases, in_parallel(real_draw, cases), strict=True) if sums}
    return pd.DataFrame(draws).T.groupby(level=[0, 1], sort=False).mean().rename(index=str)


def errors(sums: pd.DataFrame, among: str) -> pd.DataFrame:
    table = sums[among].drop(columns="plain").div(sums[among, "plain"], axis=0)
    return table.assign(**{"over the best peer": table["sc_cirrl"] / table.drop(columns="sc_cirrl").min(axis=1)})


def accuracy() -> None:
    sums = real_screens(WIDE + NARROW, N_DRAWS)
    cells, true_rate = simulate(2000, 50, 5000)
    sums.loc[("Simulated", "50"), :] = pd.Series(scored(cells, true_rate, 0 * true_rate))
    sums.index = pd.Index([f"{name}, {size} cells" for name, size in sums.index])
    error, large, covered = errors(sums, "all"), errors(sums, "large"), sums["covered"] / sums["pairs"]
    show("Squared error over the plain difference's", error, 2)
    show("The same among large changes", large[sums["pairs", "large"] >= 10], 2)
    wrong, posing = sums["wrong"] / sums["hits"], sums["posing"].div(sums["pairs", "posing"], axis=0)
    table = pd.concat([sums["hits"].round(), 100 * wrong, 100 * posing], axis=1)
    table.columns = [f"{name}: {what}" for what in ("hits", "% wrong", "% of posing") for name in sums["hits"]]
    show("Hits, those that the truth does not confirm, and the posing controls' pairs that are hits", table, 2)
    show("Share of the 90% intervals that cover", covered[["all", "hits", "large"]], 2)

    is_wide, total = sums.index.str.match("|".join(WIDE)), sums.drop(index=sums.index[-1]).sum()
    net = (sums["hits"] - 2 * sums["wrong"])[is_wide]
    over_peer, power = stats.gmean(error["over the best peer"][is_wide]), stats.gmean(net["sc_cirrl"] / net["Wilcoxon"])
    print(f"\nOn {', '.join(WIDE)}: {over_peer:.2f} of the best peer's error, {power:.1f} times Wilcoxon's net hits")
    judge(
        {
            "0.85 of the best peer's error, on those screens": over_peer <= 0.85,
            "1.5 times Wilcoxon's hits, confirmed less contradicted, on those screens": power >= 1.5,
            "at most 10% of hits unconfirmed, on every screen": wrong["sc_cirrl"].max() <= 0.1,
            "at most 0.2% of all real posing pairs are hits": total["posing", "sc_cirrl"]
            <= 0.002 * total["pairs", "posing"],
            "intervals cover 85% of all real hits": total["covered", "hits"] >= 0.85 * total["pairs", "hits"],
        }
    )


def beside_perturbvi(python: str) -> None:
    table = errors(real_screens(WIDE, 1, python), "all")[["sc_cirrl", "PerturbVI"]]
    show("Squared error over the plain difference's", table.set_axis([f"{a}, {b} cells" for a, b in table.index]), 2)


def run_ours(path: Path, backed: bool) -> dict[str, float]:
    adata = ad.read_h5ad(path, backed="r" if backed else None)
    fit = timed(sc_cirrl.tl.fit, adata, env_key="label", control="control")
    return {"fit, s": fit, "fold changes, s": timed(sc_cirrl.tl.fold_changes, adata), "peak, GB": peak_gb()}


def write_simulated(path: Path, *sizes: int) -> None:
    simulate(*sizes)[0].write_h5ad(path)


def speed(python: str) -> None:
    with TemporaryDirectory() as folder:
        isolated(write_simulated, path := Path(folder, "cells.h5ad"), 2000, 135, 5000)
        runs = {"300,000 × 5,000 × 2,000, in memory": isolated(run_ours, path, False)}
        runs["The same, from disk"] = isolated(run_ours, path, True)
        subprocess.run([python, Path(__file__).with_name("fold_changes_peers.py"), "illico", path], check=True)
        illico = float(np.load(path.with_suffix(".npy")))
        isolated(write_simulated, path, 10_000, 27, 8000)
        runs["300,000 × 8,000 × 10,000, from disk"] = isolated(run_ours, path, True)
    table = pd.DataFrame(runs).T
    show(f"Cells × genes × perturbations. For the first, illico takes {illico:.1f} s", table, 1)
    judge({"3 times illico's speed": 3 * table.iloc[0, :2].sum() <= illico, "under 4 GB": table.iloc[2, 2] < 4})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", nargs="?", choices=["perturbvi", "speed"])
    parser.add_argument("--peers", metavar="PYTHON")
    arguments = parser.parse_args()
    if arguments.mode is None:
        accuracy()
    elif arguments.peers is None:
        parser.error(f"{arguments.mode} needs --peers")
    else:
        {"perturbvi": beside_perturbvi, "speed": speed}[arguments.mode](arguments.peers)
