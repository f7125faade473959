"""The CPU's Poisson fit gives the same maps whether or not it packs a sparse spectrum."""

import numpy as np
import pytest

from tests.kernels.test_fit_kernels import counted, gaussians
from xrfmap.kernels.cpu import poisson
from xrfmap.kernels.problems import PoissonProblem


@pytest.mark.parametrize(("channels", "width"), [(333, 2), (1024, 2), (2047, 9)])
def test_leaving_out_empty_channels_changes_nothing(channels, width):
    peaks = gaussians(channels, np.linspace(0, channels - 1, 7), width)
    problem = PoissonProblem.of((0, channels), np.c_[peaks, np.full(channels, 1 / channels)], 7)
    rng = np.random.default_rng(0)
    ends = np.eye(channels)[[0, -1]]
    around_a_vector = [rng.permutation(channels) < kept for kept in (15, 16, 17)]
    spectra = np.vstack(
        [*(counted(peaks, 6, n) for n in (3000, 5, 300, 30)), ends, around_a_vector]
    )
    spectra = spectra[spectra.any(axis=1)].astype(np.float32)
    packed, _ = poisson.fit(problem, spectra, None)
    # With a trace in every channel, none can be left out.
    whole, _ = poisson.fit(problem, spectra + np.float32(1e-30), None)
    assert not packed[-2:].any()
    np.testing.assert_allclose(packed, whole, rtol=1e-3, atol=1e-3)
