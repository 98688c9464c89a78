"""The latents beside PCA and scVI: how well they tell perturbations apart, and keep depth and batch out.

python benchmarks/latents.py [--scvi]

Each method learns ten latents from 60% of the cells of two thirds of the perturbations, and is scored on the other
cells. `--scvi` needs scvi-tools. It takes the screens of counts, and one fold of three.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from _common import DATA, judge, show
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from sc_cirrl import get, sim, tl

SIZE, N_FOLDS, N_NEIGHBOURS, SCVI_EPOCHS, CELLS_PER_DECOY = 10, 3, 15, 60, 25


@dataclass(frozen=True)
class Screen:
    """`obs` has `env`, with the controls as "control", and `depth` and `batch` where they are known."""

    adata: ad.AnnData
    has_counts: bool

    @classmethod
    def of(cls, adata: ad.AnnData, env: str, control: str, *, has_counts: bool = True, **columns: str) -> "Screen":
        obs = pd.DataFrame({name: adata.obs[column] for name, column in columns.items()}, adata.obs_names)
        obs["env"] = adata.obs[env].astype(str).replace(control, "control")
        x = np.array(adata.X.toarray() if sparse.issparse(adata.X) else adata.X, np.float32)
        return cls(ad.AnnData(x, obs=obs, var=adata.var[[]])[x.any(axis=1)].copy(), has_counts)

    def __getitem__(self, rows: np.ndarray) -> "Screen":
        return Screen(self.adata[rows].copy(), self.has_counts)

    def key(self, name: str) -> str | None:
        return name if name in self.adata.obs else None

    def fit(self, **options: int) -> None:
        depth_key = self.key("depth") if self.has_counts else None
        tl.fit(self.adata, env_key="env", depth_key=depth_key, batch_key=self.key("batch"), **options)


def screens() -> Iterator[tuple[str, Screen]]:
    def read(file: str) -> ad.AnnData:
        return ad.read_h5ad(DATA / f"{file}.h5ad")

    papalexi, frangieh, sachs = read("papalexi2021_thp1"), read("frangieh2021_melanoma"), read("sachs2005_flow")
    both, sachs.X = read("originals/norman_mcfaline_perturbench_devel"), np.log1p(sachs.X)
    norman, mcfaline = (both[both.obs["dataset"] == name] for name in ("norman19", "mcfaline23"))
    yield "Papalexi", Screen.of(papalexi, "grna_target", "non-targeting", depth="response_n_umis", batch="bio_rep")
    yield "Ishikawa", Screen.of(read("ishikawa2023_ipsc"), "ko_gene", "control", batch="day")
    yield "Frangieh", Screen.of(frangieh, "gene", "quiet", depth="total_counts", batch="culture")
    yield "Datlinger", Screen.of(read("datlinger2021_jurkat"), "target", "control", depth="ncounts")
    yield "Norman", Screen.of(norman, "condition", "control", has_counts=False, depth="ncounts")
    yield "McFaline", Screen.of(mcfaline, "condition", "control", has_counts=False, depth="ncounts", batch="cell_type")
    yield "Sachs", Screen.of(sachs, "condition", "cd3_cd28", has_counts=False)
    yield "simulated", Screen.of(sim.screen(n_batches=3), "target", "non-targeting", depth="depth", batch="batch")


def cirrl(train: Screen, test: Screen) -> np.ndarray:
    train.fit(n_latent=min(SIZE, train.adata.n_vars // 2))
    return tl.predict(test.adata, train.adata, copy=True).obsm["X_cirrl"]


def untrained(train: Screen, test: Screen) -> np.ndarray:
    with patch("sc_cirrl._latents._training._LEARNING_RATE", 0):
        return cirrl(train, test)


def pca(train: Screen, test: Screen) -> np.ndarray:
    def depth(adata: ad.AnnData) -> np.ndarray:
        return adata.obs["depth"].to_numpy(float) if "depth" in adata.obs else adata.X.sum(axis=1)

    def logged(adata: ad.AnnData) -> np.ndarray:
        return np.log1p(adata.X * np.median(depth(train.adata)) / depth(adata)[:, None]) if test.has_counts else adata.X

    size = min(SIZE, train.adata.n_vars // 2)
    return PCA(size, random_state=0).fit(logged(train.adata)).transform(logged(test.adata))


def scvi(train: Screen, test: Screen) -> np.ndarray:
    from scvi import model, settings

    settings.seed = 0
    model.SCVI.setup_anndata(train.adata, batch_key=train.key("batch"))
    network = model.SCVI(train.adata, n_latent=SIZE)
    network.train(SCVI_EPOCHS, plan_kwargs={"n_epochs_kl_warmup": SCVI_EPOCHS}, enable_progress_bar=False)
    return network.get_latent_representation(test.adata)


def separation(z: np.ndarray, env: np.ndarray, label: str) -> float:
    """The AUC, less a half, of a linear discriminant between a perturbation and the controls, learnt on other cells."""
    precision, rows = np.linalg.pinv(np.cov(z.T)), np.isin(env, [label, "control"])
    z, is_perturbed = z[rows] - z[env == "control"].mean(0), env[rows] == label
    half, score = np.random.default_rng(0).random(len(z)) < 0.5, np.zeros(len(z))
    for side in (half, ~half):
        score[~side] = z[~side] @ precision @ (z[side & is_perturbed].mean(0) - z[side & ~is_perturbed].mean(0))
    return roc_auc_score(is_perturbed, score) - 0.5


def explained(z: np.ndarray, nuisance: pd.DataFrame) -> float:
    return LinearRegression().fit(z, nuisance).score(z, nuisance)


def quality(z: np.ndarray, obs: pd.DataFrame, unseen: list[str]) -> dict[str, float]:
    env, scores = obs["env"].to_numpy(), {}
    alike = (env[NearestNeighbors(n_neighbors=N_NEIGHBOURS).fit(z).kneighbors()[1]] == env[:, None]).mean(axis=1)
    for kind, labels in {"fitted": set(env) - {"control", *unseen}, "unseen": unseen}.items():
        scores[f"separation, {kind}"] = np.mean([separation(z, env, label) for label in labels])
        scores[f"neighbours, {kind}"] = np.mean([alike[env == one].mean() / (env == one).mean() for one in labels])
    if "depth" in obs:
        scores["depth R²"] = explained(z, np.log(obs[["depth"]]))
    if "batch" in obs:
        scores["batch R²"] = explained(z, pd.get_dummies(obs["batch"].astype(str)))
    return scores


def run(screen: Screen, methods: list[Callable[[Screen, Screen], np.ndarray]], fold: int) -> Iterator[dict]:
    env, rng = screen.adata.obs["env"], np.random.default_rng(0)
    unseen = list(rng.permutation(sorted(set(env) - {"control"}))[fold::N_FOLDS])
    is_train = ~env.isin(unseen).to_numpy() & (rng.random(len(env)) < 0.6)
    for method in methods:
        train, test = screen[is_train], screen[~is_train]
        yield {"method": method.__name__} | quality(method(train, test), test.adata.obs, unseen)


def whole_fit(screen: Screen) -> dict[str, float]:
    """Fit with half the controls dealt to perturbations that do nothing: what training gains, and their tests."""
    screen, rng = screen[:], np.random.default_rng(0)
    controls = rng.permutation(screen.adata.obs_names[screen.adata.obs["env"] == "control"])
    n_decoys = len(controls) // 2 // CELLS_PER_DECOY
    names = [f"decoy{i}" for i in range(n_decoys)]
    screen.adata.obs.loc[controls[: n_decoys * CELLS_PER_DECOY], "env"] = names * CELLS_PER_DECOY
    screen.fit()
    table = get.perturbations(screen.adata)
    tests = table.obs.loc[names, ["pvalue", "padj"]] < 0.05
    history = screen.adata.uns["cirrl"]["history"][["loss", "dpa", "prior"]]
    changes = (100 * (history.iloc[-1] / history.iloc[0] - 1)).set_axis(["loss, %", "L_DPA, %", "L_G, %"])
    counts = {"posing": n_decoys, "p < 0.05": tests["pvalue"].sum(), "hits": tests["padj"].sum()}
    return {"latents": table.n_vars} | changes.to_dict() | counts


def side_by_side(table: pd.DataFrame, peer: str) -> pd.DataFrame:
    ours, theirs = (table.xs(method, level="method") for method in ("cirrl", peer))
    digits = {name: 3 if name.startswith("separation") else 2 for name in table}
    text = {
        name: [f"{a:.{n}f} / {b:.{n}f}" for a, b in zip(ours[name], theirs[name], strict=True)]
        for name, n in digits.items()
    }
    return pd.DataFrame(text, ours.index).mask(ours.isna(), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scvi", action="store_true")
    with_scvi = parser.parse_args().scvi
    # On Datlinger's 2,000 genes scVI would take longer than on all the rest.
    chosen = {
        name: screen for name, screen in screens() if not with_scvi or (screen.has_counts and name != "Datlinger")
    }
    methods, folds = ([cirrl, pca, scvi], [0]) if with_scvi else ([cirrl, untrained, pca], range(N_FOLDS))
    rows = [row | {"screen": name} for name in chosen for fold in folds for row in run(chosen[name], methods, fold)]
    table = pd.DataFrame(rows).groupby(["screen", "method"], sort=False).mean()
    show(f"Ours / {'scVI' if with_scvi else 'PCA'}, on new cells", side_by_side(table, methods[-1].__name__))
    if with_scvi:
        return
    # No method separates McFaline's perturbations at all, so its ratio is noise.
    scores = table.filter(regex="separation|neighbours").drop("McFaline", level="screen")
    ratios = np.exp(np.log(scores / scores.xs("pca", level="method")).groupby("method").mean()).drop("pca")
    show("The geometric mean over PCA's", ratios)
    show("Training, and controls posing", pd.DataFrame({name: whole_fit(one) for name, one in chosen.items()}).T, 2)
    ratio = ratios.loc["cirrl"]
    judge(
        {
            "separation of fitted perturbations at least 1.1 times PCA's": ratio["separation, fitted"] >= 1.1,
            "of unseen ones at least 0.97 times": ratio["separation, unseen"] >= 0.97,
        }
    )


if __name__ == "__main__":
    main()
