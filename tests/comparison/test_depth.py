import numpy as np
from scipy import stats

from sc_cirrl._comparison import DepthCurve


def test_thinning_finds_depths_own_effect_where_deeper_cells_also_differ():
    rng = np.random.default_rng(0)
    depth = rng.lognormal(0, 0.4, 200_000)
    rate, share = np.array([1.5 * np.ones(len(depth)), 1.5 * depth**0.5]).T, rng.uniform(0.2, 1, (len(depth), 1))
    counts = rng.poisson(rate * depth[:, None])
    change = np.log1p(rng.binomial(counts, share) / (depth[:, None] * share)) - np.log1p(counts / depth[:, None])
    curve = DepthCurve.of(np.log(depth), np.log(depth * share[:, 0]), change)
    expected = [stats.poisson(1.5 * d).expect(lambda k, d=d: np.log1p(k / d)) for d in (0.5, 1)]
    np.testing.assert_allclose(np.diff(curve(np.log([0.5, 1])), axis=0)[0], np.diff(expected)[0], atol=0.01)
