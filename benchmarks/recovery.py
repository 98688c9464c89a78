"""Does the default find the true latents and their number? By mixing, size, features and noise.

python benchmarks/recovery.py
"""

import numpy as np
import pandas as pd
from _common import in_parallel, judge, show

from sc_cirrl import get, sim, tl

N_SEEDS = 3
#: (mixing, latents, features, noise as a share of each feature's standard deviation)
SETTINGS = [
    *(("quadratic", k, d, 0) for k, d in ((1, 10), (2, 10), (3, 10), (4, 50), (6, 200), (8, 2000))),
    *(("cubic", k, d, 0) for k, d in ((2, 10), (4, 100), (8, 500))),
    *(("relu", k, d, 0) for k, d in ((1, 10), (2, 10), (3, 10), (4, 50), (8, 200))),
    *(("quadratic", k, d, noise) for k, d, noise in ((2, 10, 0.1), (4, 100, 0.1), (8, 500, 0.1), (3, 2000, 0.5))),
    *(("cubic", k, d, noise) for k, d, noise in ((2, 10, 0.05), (2, 200, 0.1))),
    *(("relu", k, d, noise) for k, d, noise in ((2, 10, 0.05), (3, 200, 0.2))),
]
MIXINGS = {"quadratic": {"degree": 2}, "cubic": {"degree": 3}, "relu": {"mixing": "relu"}}
FIT = {"env_key": "env", "response": "y", "holdout": "test", "gamma": 10}


def run(case: tuple[tuple[str, int, int, float], int]) -> dict[str, object]:
    (mixing, n_latent, n_features, noise), seed = case
    adata = sim.scm(n_latent=n_latent, n_features=n_features, noise=noise, rng=100 + seed, **MIXINGS[mixing])
    row: dict[str, object] = {"mixing": mixing, "latents": n_latent, "features": n_features, "noise": noise}
    tl.fit(adata, **FIT | {"gamma": "auto"})
    tl.set_gamma(adata, min(10, adata.uns["cirrl"]["max_gamma"]))
    is_train = (adata.obs["split"] == "train").to_numpy()
    design, truth = (
        np.column_stack([adata.obsm["X_cirrl"], np.ones(adata.n_obs)])[is_train],
        adata.obsm["X_true"][is_train],
    )
    left = truth - design @ np.linalg.lstsq(design, truth)[0]
    oracle = tl.compare(
        adata,
        **FIT | {"gamma": 1},
        obsm="X_true",
        objective="paper",
        n_latent=n_latent,
        n_steps=1,
        gammas=[10],
        baselines="oracle",
        simple_baselines=False,
    )
    is_recovered = adata.uns["cirrl"]["recipe"] == "recovered"
    return row | {
        "recovered": is_recovered,
        "right size": is_recovered and design.shape[1] - 1 == n_latent,
        "R²": 1 - (left.var(0) / truth.var(0)).mean(),
        "MSE / oracle": get.errors(adata).loc["test", "mse"]
        / oracle.query("method == 'oracle' and gamma == 10")["mse"].mean(),
    }


def main() -> None:
    runs = pd.DataFrame(in_parallel(run, [(setting, seed) for setting in SETTINGS for seed in range(N_SEEDS)]))
    by_setting = runs.groupby(["mixing", "latents", "features", "noise"], sort=False)
    table = by_setting[["recovered", "right size"]].sum().join(by_setting[["R²", "MSE / oracle"]].median())
    show(f"Counts and medians over {N_SEEDS} seeds, at η = γ = 10", table.reset_index().set_index("mixing"))
    clean = runs.query("noise == 0 and (mixing != 'relu' or latents <= 2)")
    judge(
        {
            "the right size in 80% of clean polynomial and small ReLU runs": clean["right size"].mean() >= 0.8,
            "their median MSE within 1.05 of the oracle's": clean["MSE / oracle"].median() <= 1.05,
        }
    )


if __name__ == "__main__":
    main()
