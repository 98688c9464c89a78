import anndata as ad
import numpy as np
import pytest
from reading import assert_same_sample, prepared

import sc_cirrl
from sc_cirrl._data._screening import MAX_PREDICTORS


@pytest.fixture(scope="module")
def padded():
    """A hundred real genes, and 1,500 of noise."""
    adata = sc_cirrl.sim.screen(n_cells=2000, n_genes=100, n_perturbations=12, density=0.6)
    noise = np.random.default_rng(0).poisson(0.5 * adata.obs[["depth"]] / adata.obs["depth"].mean(), (2000, 1500))
    return ad.concat([adata, ad.AnnData(noise.astype(np.float32), obs=adata.obs[[]])], axis=1, merge="first")


def is_real(genes):
    return np.array([name.startswith("gene") for name in genes])


def test_informative_genes_are_kept_and_noise_is_not(padded):
    data = prepared(padded)
    allowed = is_real(data.preprocessor.genes[data.is_allowed[-1]])
    assert allowed.sum() > 30
    assert (~allowed).sum() < 20
    assert is_real(data.preprocessor.genes[data.preprocessor.latent_genes]).sum() > 70


def test_the_latent_genes_do_not_depend_on_the_response(padded):
    schemas = [prepared(padded, response=response).preprocessor for response in ([], "fitness", "score")]
    assert len({tuple(schema.genes[schema.latent_genes]) for schema in schemas}) == 1


def test_a_folds_genes_are_chosen_without_it(padded):
    adata, before = padded.copy(), prepared(padded)
    in_fold = before.split.fold == 0
    adata.obs["fitness"] += 6 * in_fold * (adata.X[:, -1].toarray()[:, 0] - 0.5)
    after = prepared(adata)
    assert after.is_allowed[:, list(after.preprocessor.genes).index("1499")].tolist() == [False, True, True, True, True]


def test_each_of_many_responses_gets_its_own_gene(padded):
    adata, rng = padded.copy(), np.random.default_rng(0)
    values = adata.X[:, 100:300].toarray() + rng.normal(size=(2000, 200)) * 1.5
    adata.obsm["panel"] = np.where(rng.random(values.shape) < 0.3, np.nan, values)
    data = prepared(adata, response="panel")
    assert set(adata.var_names[100:300]) <= set(data.preprocessor.genes[data.is_allowed.all(axis=0)])
    assert len(data.preprocessor.genes) <= MAX_PREDICTORS


def test_held_out_cells_influence_nothing(padded):
    arguments, is_held = (
        {"response": ["gene20", "fitness"], "max_cells": 1000},
        (padded.obs["target"] == "gene1").to_numpy(),
    )
    changed = padded.copy()
    changed.X = np.where(is_held[:, None], 0.37, changed.X.toarray())
    changed.obs.loc[is_held, "fitness"] += 7
    assert_same_sample(
        prepared(changed, holdout=["gene1"], **arguments), prepared(padded[~is_held].copy(), **arguments)
    )
