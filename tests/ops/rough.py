"""Scans with the faults of measured ones, made from xraylib's tables, and a model for them."""

import functools

import numpy as np

from tests.physics.spectra import lines_of
from tests.reading import write

GAIN, CHANNELS, BEAM = 0.02, 660, 12.0
SAMPLE = {"Ca_K": 2000, "Fe_K": 4000, "Cu_K": 500}
_lines = functools.cache(lines_of)


def peak(kev, stretch=1.0, shift=0.0, noise=0.12):
    """Of unit area, on a scale that puts channel c at `shift + stretch * c`."""
    axis = GAIN * (np.arange(CHANNELS) - shift) / stretch
    shape = np.exp(-0.5 * (axis - kev) ** 2 / ((noise / 2.3548) ** 2 + 0.00385 * 0.114 * kev))
    return shape / shape.sum()


def rate(groups=SAMPLE, continuum=300.0, beam=BEAM, scatter=150.0, **scale):
    under = np.exp(-np.arange(CHANNELS) / 300)
    total = continuum * under / under.sum() + scatter * peak(beam, **scale)
    for name, counts in groups.items():
        for kev, share in zip(*_lines(name, beam), strict=True):
            total += counts * share * peak(kev, **scale)
    return total


def counted(expected, shape=(), seed=0):
    expected = np.broadcast_to(expected, (*shape, CHANNELS)) if shape else expected
    return np.random.default_rng(seed).poisson(expected).astype(np.uint32)


def model(lines=tuple(SAMPLE), **keys):
    scale = {"calibration": {"gain": GAIN}, "incident_energy": BEAM, "range": (1.0, 12.6)}
    return {"lines": list(lines), **scale, **keys}


def scan_file(path, spectra, **others):
    """`spectra` is (y, x, channel), or a list of such with a list for what each detector has."""
    contents = {"data": spectra}
    if isinstance(spectra, list):
        contents = {f"det{index}/counts": own for index, own in enumerate(spectra)}
    for name, values in others.items():
        if isinstance(values, list):
            contents |= {f"det{index}/{name}": own for index, own in enumerate(values)}
        else:
            contents[name.replace("__", "@")] = values
    return write(path, contents)


def pulls(fit, truth, component="Fe_K"):
    """The mean of a map's deviations in its own sigmas, and their root mean square."""
    one = fit.sel(component=component)
    deviations = ((one["data"] - truth) / one["sigma"]).values
    return np.nanmean(deviations), np.sqrt(np.nanmean(deviations**2))


def assert_true(fit, truth, component="Fe_K"):
    """The map is the truth, within noise that its `sigma` describes."""
    bias, scatter = pulls(fit, truth, component)
    assert abs(bias) < 0.3
    assert 0.85 < scatter < 1.15
