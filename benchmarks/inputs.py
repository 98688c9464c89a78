"""Screens as they come: thousands of uninformative genes, another depth, a leaking total, and false discoveries.

python benchmarks/inputs.py
"""

import anndata as ad
import numpy as np
import pandas as pd
from _common import DATA, in_parallel, judge, show

from sc_cirrl import get, sim, tl

RESPONSES = ("STAT1", "PSMB9", "UBE2L6", "CMTM6")
HOLDOUT = ["ATF2", "BRD4", "CAV1", "IFNGR1", "IRF7", "MYC", "SMAD4", "STAT2"]


def papalexi() -> ad.AnnData:
    return ad.read_h5ad(DATA / "papalexi2021_thp1.h5ad")


def held_out_mse(adata: ad.AnnData) -> float:
    return get.errors(adata).query("split == 'holdout'")["mse"].mean()


def padding(response: str) -> dict[str, object]:
    """Pad to 20,000 genes with counts that depend on depth alone."""
    if response in RESPONSES:
        adata, arguments = papalexi(), {"env_key": "grna_target", "depth_key": "response_n_umis", "holdout": HOLDOUT}
    else:
        adata, arguments = (
            sim.screen(),
            {"env_key": "target", "depth_key": "depth", "holdout": [f"gene{i}" for i in range(12)]},
        )
    rng, depth = np.random.default_rng(0), adata.obs[arguments["depth_key"]].to_numpy(float)
    rates = rng.lognormal(-3, 1.5, 20_000 - adata.n_vars)
    totals = rng.poisson(rates * adata.n_obs)
    cells = rng.choice(adata.n_obs, totals.sum(), p=depth / depth.sum())
    noise = type(adata.X)(
        (np.ones(len(cells), adata.X.dtype), (cells, np.repeat(np.arange(len(rates)), totals))),
        (adata.n_obs, len(rates)),
    )
    padded = ad.concat([adata, ad.AnnData(noise, obs=adata.obs[[]])], axis=1, merge="first")
    for data in (adata, padded):
        tl.fit(data, response=response, **arguments)
    kept = get.gene_effects(padded).index.isin(adata.var_names)
    return {
        "response": response,
        "MSE padded / panel": held_out_mse(padded) / held_out_mse(adata),
        "panel genes kept": kept.sum(),
        "padding kept": (~kept).sum(),
    }


def transfer(response: str) -> dict[str, object]:
    """Predict a replicate and perturbations never seen, at full and at half depth, and score both on full depth."""
    adata = papalexi()
    is_new = (adata.obs["bio_rep"] == "rep_3").to_numpy()
    train, new = (
        adata[~is_new].copy(),
        adata[is_new & adata.obs["grna_target"].isin([*HOLDOUT, "non-targeting"])].copy(),
    )
    tl.fit(train, env_key="grna_target", response=response, batch_key="bio_rep", holdout=HOLDOUT)
    tl.predict(new, train)
    shallow = new[:, new.var_names != response].copy()
    shallow.X.data = np.random.default_rng(0).binomial(shallow.X.data, 0.5)
    tl.predict(shallow, train)
    truth = new.obs["cirrl_observed"]
    return {"response": response} | {
        f"R², {name}": 1 - ((data.obs["cirrl_pred"] - truth) ** 2).mean() / truth.var()
        for name, data in (("new batch", new), ("new batch at half depth", shallow))
    }


def leak(response: str) -> dict[str, object]:
    """Normalise the ten RPE1 genes to one total, and see how much of the response then seems predictable."""
    adata = ad.read_h5ad(DATA / "replogle2022_rpe1.h5ad")
    test = adata.obs.loc[adata.obs["split"] == "test", "gene"].unique()
    adata.X = np.log1p(250 * np.expm1(adata.X) / np.expm1(adata.X).sum(1, keepdims=True))
    row: dict[str, object] = {"response": response}
    for name, transform in (("left open", "none"), ("closed (default)", "auto")):
        tl.fit(adata, env_key="gene", response=response, holdout=test, transform=transform)
        row[f"MSE, leak {name}"] = held_out_mse(adata)
    return row


def discoveries(case: tuple[str, bool]) -> dict[str, object]:
    """Let four control guides pose as perturbations: as they are, or dealt at random into groups of 50 cells."""
    (response, shuffled), adata, rng = case, papalexi(), np.random.default_rng(0)
    guides = adata.obs["grna_id"].astype(str)
    poses = guides.isin(rng.permutation(sorted(set(guides[guides.str.startswith("NT")])))[:4])
    names = np.char.add("NT", rng.integers(poses.sum() // 50, size=adata.n_obs).astype(str)) if shuffled else guides
    adata.obs["env"] = adata.obs["grna_target"].astype(str).mask(poses, names)
    tl.fit(
        adata,
        env_key="env",
        response=response,
        control="non-targeting",
        batch_key="bio_rep",
        depth_key="response_n_umis",
    )
    ranking = tl.rank_perturbations(adata)
    fakes, found = ranking[ranking.index.str.startswith("NT")], ranking["padj"] < 0.05
    return {
        "controls": "random groups" if shuffled else "whole guides",
        "tests": len(fakes),
        "p < 0.05": (fakes["pvalue"] < 0.05).sum(),
        "false discoveries": (fakes["padj"] < 0.05).sum(),
        "all discoveries": found.sum(),
        "own knockouts": ranking["targets_response"].sum(),
        "own knockouts found": found[ranking["targets_response"]].sum(),
        "own knockouts first": int(ranking["targets_response"].iloc[0]),
    }


def main() -> None:
    padded = pd.DataFrame(in_parallel(padding, [*RESPONSES, "fitness", "score"])).set_index("response")
    show("Padded to 20,000 genes", padded)
    show("Across batches and depths", pd.DataFrame(in_parallel(transfer, RESPONSES)).set_index("response"), 2)
    show("Totals that include the response", pd.DataFrame(in_parallel(leak, ("EIF1", "PTMA"))).set_index("response"))
    genes = (*RESPONSES, "JAK2", "STAT2", "STAT3", "TNFRSF14", "IFNGR2", "NFKBIA")
    nulls = pd.DataFrame(in_parallel(discoveries, [(gene, shuffled) for gene in genes for shuffled in (False, True)]))
    nulls = nulls.groupby("controls").sum()
    show(f"Control guides posing as perturbations, summed over {len(genes)} responses", nulls)
    judge(
        {
            "padding costs under 1% on average": padded["MSE padded / panel"].mean() < 1.01,
            "at most 5% of discoveries are posing controls": (
                nulls["false discoveries"] <= 0.05 * nulls["all discoveries"]
            ).all(),
        }
    )


if __name__ == "__main__":
    main()
