"""A small, seeded run of benchmarks/rough_maps.py."""

import numpy as np

from benchmarks.rough_maps import errors, make, with_xrfmap


def test_phases_under_a_falling_beam_with_dead_time_are_unbiased_with_true_sigma():
    scan = make(("dead time", "falling beam", "phases"), side=48)
    found = errors(scan, *with_xrfmap(scan))

    assert scan.exposure.max() > 2 * scan.exposure.min()
    assert np.abs(found.bias / found.scatter).max() < 0.3
    np.testing.assert_allclose(found.sigma, 1, atol=0.1)


def test_calibrating_on_tailed_peaks_invents_no_step_to_inflate_the_maps():
    scan = make(("tails",))
    found = errors(scan, *with_xrfmap(scan))
    major = found.truth > 1000
    assert np.abs(found.bias[major] / found.truth[major]).max() < 0.03
