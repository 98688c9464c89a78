"""Reading a screen as a fit and a prediction do, without training a model."""

import numpy as np
import scanpy as sc

from sc_cirrl._data import Problem, Screen, Selection, held_out, open_screen, prepare


def prepared(adata, holdout=(), client=None, supervised=True, **arguments):
    selection = Selection(**{"env_key": "target", "response": "fitness"} | arguments)
    problem = Problem.of(Screen.of(adata), selection, client)
    return prepare(problem, held_out(problem.labels, problem.labelling, list(holdout)), supervised, 0)


def ridge(x, y):
    centred = x - x.mean(axis=0)
    return np.linalg.solve(centred.T @ centred + 10 * np.eye(x.shape[1]), centred.T @ np.nan_to_num(y))


def opened(adata, data, **locations):
    return open_screen(Screen.of(adata), data.preprocessor, locations)


def read(source, part):
    """One array of the chunks, for all cells. No added variance is zeros."""

    def take(chunk):
        return np.zeros(chunk.y.shape) if getattr(chunk, part) is None else getattr(chunk, part)

    return np.concatenate(list(source.stream.map(take)))


def assert_same_sample(first, second):
    assert list(first.preprocessor.genes) == list(second.preprocessor.genes)
    np.testing.assert_array_equal(first.is_allowed, second.is_allowed)
    for part in ("x", "depth", "y", "env", "fold"):
        np.testing.assert_array_equal(getattr(first.sample, part), getattr(second.sample, part), err_msg=part)


def _regress_out(adata):
    adata.obs["noise"] = np.random.default_rng(0).normal(size=adata.n_obs)
    sc.pp.regress_out(adata, "noise")


def _elementwise(function):
    return lambda adata: setattr(adata, "X", function(adata.X).astype(np.float32))


_STEPS = {
    "median": sc.pp.normalize_total,
    "1e4": lambda adata: sc.pp.normalize_total(adata, target_sum=1e4),
    "log": sc.pp.log1p,
    "log2": lambda adata: sc.pp.log1p(adata, base=2),
    "log3": lambda adata: sc.pp.log1p(adata, base=3),
    "root": sc.pp.sqrt,
    "scale": lambda adata: sc.pp.scale(adata, max_value=10),
    "divide": lambda adata: sc.pp.scale(adata, zero_center=False),
    "filter": lambda adata: sc.pp.filter_genes(adata, min_cells=adata.n_obs // 4),
    "variable": lambda adata: sc.pp.highly_variable_genes(adata, n_top_genes=adata.n_vars * 2 // 3),
    "pearson": sc.experimental.pp.normalize_pearson_residuals,
    "downsample": lambda adata: sc.pp.downsample_counts(adata, counts_per_cell=int(np.median(adata.X.sum(axis=1)))),
    "regress": _regress_out,
    "centre": _elementwise(lambda x: x - x.mean(axis=1, keepdims=True)),
    "unit_length": _elementwise(lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
    "round": _elementwise(lambda x: x.round(2)),
    "asinh": _elementwise(np.arcsinh),
}


def processed(counts, steps):
    """A dense copy after some of scanpy's steps, named with spaces between."""
    adata = counts.copy()
    adata.X = (adata.X if isinstance(adata.X, np.ndarray) else adata.X.toarray()).astype(np.float32)
    for step in steps.split():
        _STEPS[step](adata)
    return adata
