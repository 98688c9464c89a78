import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import fit

import sc_cirrl


@pytest.fixture(scope="session")
def original():
    return sc_cirrl.sim.screen(n_cells=1500, n_genes=60, n_perturbations=12, n_batches=2, density=0.6)


@pytest.fixture
def counts(original):
    return original.copy()


@pytest.fixture
def logged(counts):
    counts.X = np.log1p(counts.X.toarray())
    return counts


@pytest.fixture(scope="session")
def fitted_once(original):
    return fit(original.copy(), holdout=["gene1", "gene2"], n_steps=None)


@pytest.fixture
def fitted(fitted_once):
    return fitted_once.copy()


@pytest.fixture(scope="session")
def comparison(original):
    return sc_cirrl.tl.cross_validate(original, env_key="target", response="fitness", n_folds=3, gammas=[0, 1, 2])


@pytest.fixture
def mudata():
    warnings.filterwarnings("ignore", module="mudata")
    return pytest.importorskip("mudata")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
