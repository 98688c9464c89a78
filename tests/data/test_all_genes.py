import numpy as np
import pytest
from reading import prepared, processed

from sc_cirrl._data import Screen, all_genes
from sc_cirrl._data._blocks import dense


def read_all(adata, model):
    genes = all_genes(Screen.of(adata), model, {})
    values, depth = zip(*genes.map(lambda rows, block, depth: (dense(block), depth)), strict=True)
    return genes, np.vstack(values), np.concatenate(depth)


@pytest.mark.parametrize("steps", ["", "log", "log2 filter"])
@pytest.mark.parametrize("depth_key", [None, "size"])
def test_counts_come_back_with_their_depth(counts, steps, depth_key):
    counts.obs["size"] = np.random.default_rng(0).integers(500, 900, counts.n_obs)
    model, adata = prepared(counts, response="gene3", depth_key=depth_key).preprocessor, processed(counts, steps)
    genes, values, depth = read_all(adata, model)
    np.testing.assert_array_equal(values, counts[:, genes.names].X.toarray())
    is_scarce = values.sum(axis=0) <= 0.05 * values.sum()
    np.testing.assert_allclose(depth, counts.obs["size"] if depth_key else values[:, is_scarce].sum(axis=1))
    assert genes.are_counts
    assert genes.targeted(["sggene3"]).indices.tolist() == [list(genes.names).index("gene3")]


@pytest.mark.parametrize("steps", ["1e4", "1e4 log", "1e4 log divide"])
def test_normalised_values_come_back_unlogged(counts, steps):
    model = prepared(counts).preprocessor
    genes, values, depth = read_all(processed(counts, steps), model)
    np.testing.assert_allclose(values, processed(counts, "1e4").X, rtol=1e-3)
    np.testing.assert_allclose(
        depth * values[:, genes.in_depth].sum(axis=1).mean(), values[:, genes.in_depth].sum(axis=1), rtol=1e-4
    )
    assert not genes.are_counts
    assert (read_all(processed(counts, steps)[:, ::2], model)[2] == 1).all()


def test_other_values_are_refused_unless_raw_has_counts(counts):
    model, residuals = prepared(counts).preprocessor, processed(counts, "pearson")
    with pytest.raises(ValueError, match="need sequencing counts"):
        read_all(residuals, model)
    residuals.raw = counts
    np.testing.assert_array_equal(read_all(residuals[:, :9], model)[1], counts.X.toarray())


def test_logs_of_a_few_abundant_genes_are_told_from_logs_of_fluorescence(counts):
    model, rng, adata = prepared(counts).preprocessor, np.random.default_rng(0), counts[:, :10].copy()
    rates = rng.poisson(np.linspace(20, 60, 10), (1500, 10)) / rng.uniform(0.5, 2, (1500, 1))
    adata.X = np.log1p(rates)
    np.testing.assert_allclose(read_all(adata, model)[1], rates, rtol=1e-5)
    adata.X = rng.lognormal(4, 1, (1500, 10))
    with pytest.raises(ValueError, match="fluorescence"):
        read_all(processed(adata, "log"), model)
