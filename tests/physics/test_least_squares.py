import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

from xrfmap.physics.least_squares import non_negative


@given(
    seed=st.integers(0, 10**6),
    columns=st.integers(1, 40),
    rows=st.sampled_from([6, 150]),
    apart=st.sampled_from([0, 1e-9, 1e-5, 1e-2, 3]),
)
def test_the_fit_is_scipys_on_the_whole_matrix(seed, columns, rows, apart):
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, rows, columns)
    centres = np.append(centres, centres[0] + apart)
    shapes = np.exp(-0.5 * ((np.arange(rows)[:, None] - centres) / 3) ** 2)
    spectrum = shapes @ rng.normal(50, 100, columns + 1) + rng.normal(0, 1, rows)
    scales = 10 ** rng.uniform(-6, 6, columns + 1)
    x = non_negative(shapes * scales, spectrum)
    assert x.min() >= 0
    best = shapes @ nnls(shapes, spectrum, maxiter=10_000)[0]
    assert np.linalg.norm(shapes * scales @ x - best) <= 1e-6 * np.linalg.norm(spectrum)
