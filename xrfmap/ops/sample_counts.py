"""The counts in a sample of a scan's spectra, and the value that one count has there."""

import numpy as np

from xrfmap.ops.base import Sample
from xrfmap.physics import count_unit


def counts_in(sample: Sample, channels: slice) -> np.ndarray:
    """The sum over `channels` of each spectrum, as (detector, pixel). None is negative."""
    return np.maximum(sample.spectra[..., channels].sum(axis=2, dtype=np.float64), 0)


def unit_of(sample: Sample) -> count_unit.CountUnit:
    """The value of one count in the detector that has the most counts."""
    if len(spectra := sample.spectra) == 1 or spectra.dtype.kind != "f":
        return count_unit.find(spectra[0])
    return count_unit.find(spectra[np.abs(spectra).sum(axis=(1, 2)).argmax()])
