"""What the CPU fits' way of filling vector lanes could get wrong: edges, signs and reach."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.test_fit_kernels import fit, plain_snip, problem_of, scattered
from xrfmap.kernels.device import CPU
from xrfmap.kernels.problems import NnlsProblem


@pytest.mark.parametrize("dtype", ["int16", "uint32"])
@given(
    seed=st.integers(0, 10**6),
    pixels=st.integers(1, 70),
    width=st.integers(12, 140),
    margins=st.tuples(st.integers(0, 20), st.integers(0, 20)),
)
def test_only_the_range_counts_and_integers_keep_their_value(dtype, seed, pixels, width, margins):
    rng, limits, (lo, after) = np.random.default_rng(seed), np.iinfo(dtype), margins
    spectra = rng.integers(limits.min, limits.max, (pixels, lo + width + after), dtype)
    inside, valid = spectra[:, lo : lo + width], rng.random(pixels) < 0.8
    peaks = scattered(width, 2)
    found = fit(CPU, "weighted", problem_of("weighted", (lo, lo + width), peaks), spectra, valid)
    alone = fit(CPU, "weighted", problem_of("weighted", (0, width), peaks), np.float32(inside))
    np.testing.assert_array_equal(found[0], np.where(valid, alone[0], np.nan))
    np.testing.assert_array_equal(found[1], inside[valid].sum(axis=0, dtype=float))


@given(seed=st.integers(0, 10**6), channels=st.integers(4, 300), passes=st.integers(1, 6))
def test_snip_in_place_takes_neighbours_at_any_distance(seed, channels, passes):
    rng = np.random.default_rng(seed)
    ends = np.sort(rng.integers(-80, 80, (2, passes, 1, 1)), axis=0)
    reach = rng.integers(*ends, (passes, channels, 2), endpoint=True)
    neighbours = np.clip(np.arange(channels)[:, None] + reach, 0, channels - 1)
    problem = NnlsProblem.of((0, channels), scattered(channels, 1), neighbours)
    spectra = rng.exponential(100, (3, channels)).astype(np.float32)
    expected = [plain_snip(spectrum, neighbours).sum() for spectrum in spectra]
    np.testing.assert_allclose(fit(CPU, "nnls", problem, spectra)[0][1], expected, rtol=2e-5)
