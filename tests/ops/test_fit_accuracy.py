"""A small, seeded run of benchmarks/accuracy.py."""

import numpy as np
import pytest

from benchmarks.accuracy import cramer_rao, figures, rock, steel
from xrfmap import ops


@pytest.mark.parametrize(("make", "counts"), [(steel, 100), (rock, 2000), (steel, 50_000)])
def test_weighted_is_unbiased_with_true_sigma_and_poisson_is_efficient(run, make, counts):
    sample = make(64, counts)
    steps = {method: ops.Fit(sample.model, method=method) for method in ("weighted", "poisson")}
    result = run(sample.measured(), steps)
    bound = cramer_rao(sample)
    weighted, poisson = (figures(sample, bound, result.dataset(name).load()) for name in steps)

    assert np.abs(weighted["bias"]).max() < 0.1
    np.testing.assert_allclose(weighted["sigma"], 1, atol=0.1)
    np.testing.assert_allclose(poisson["bound"], 1, atol=0.05)
    np.testing.assert_allclose([weighted["chi2"], poisson["chi2"]], 1, atol=0.03)
    assert len(poisson["bound"]) >= 2
    assert result.dataset("poisson").attrs["unconverged"] == 0
