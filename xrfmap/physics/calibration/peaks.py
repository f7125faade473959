"""Find the peaks of a spectrum without knowing its energy scale."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from xrfmap.errors import InputError

_SIGNIFICANT = 4.5  # standard deviations
_RIPPLE = 0.005  # of the counts: unevenness between channels that is no peak
_MOST_PEAKS = 24
_DROP, _LEAST_SCATTER = 3.0, 0.002
_PILING = 0.05  # of the tallest peak, for one whose sum peaks may show
_NARROWEST = 0.7  # channels, of the filter


@dataclass(frozen=True)
class Peaks:
    """The peaks' positions in channels, heights above their surroundings, and significances.

    `sigma` is the standard deviation, in channels, of a typical peak, which lies at `typical`.
    """

    channels: np.ndarray
    heights: np.ndarray
    significance: np.ndarray
    sigma: float
    typical: float


def find_peaks(counts: np.ndarray) -> Peaks:
    typical, sigma = _typical_peak(counts)
    response, significance = _curvature(counts, max(0.8 * sigma, _NARROWEST))
    at = np.flatnonzero(_is_highest(response) & (significance > _SIGNIFICANT))
    at = at[(at > 2 * sigma) & (at < len(counts) - 1 - 2 * sigma)]
    at = at[np.argsort(-significance[at])[:_MOST_PEAKS]]
    if not len(at):
        raise _no_peaks(counts)
    channels = at + _vertex(response[at - 1], response[at], response[at + 1])
    return Peaks(channels, response[at], significance[at], sigma, typical)


def last_peaks(counts: np.ndarray, peaks: Peaks) -> np.ndarray:
    """The channels of the peaks that may be scatter: those after which the counts drop.

    The highest comes first.
    """
    tall = peaks.heights > _PILING * peaks.heights.max()
    sums = np.add.outer(peaks.channels[tall], peaks.channels[tall]).ravel()
    piled = ~tall & (np.abs(peaks.channels[:, None] - sums).min(axis=1) < peaks.sigma)
    found = np.sort(peaks.channels[~piled])[::-1]
    edges = found + peaks.sigma * np.array([[-20], [3], [9], [32]])
    below, _, above = np.diff(np.interp(edges, np.arange(len(counts)), counts.cumsum()), axis=0)
    return found[(below > _DROP * above) & (below > _LEAST_SCATTER * counts.sum())]


def _no_peaks(counts: np.ndarray) -> InputError:
    return InputError(
        f"the sum spectrum, of {counts.sum():,.0f} counts in {len(counts)} channels, shows no "
        "peaks to calibrate on"
    )


def _curvature(counts: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The response to a filter of zero area, and that in units of its noise."""
    x = np.arange(-np.ceil(4 * scale), np.ceil(4 * scale) + 1) / scale
    kernel = (1 - x**2) * np.exp(-(x**2) / 2) / scale
    kernel -= kernel.mean()
    response = ndimage.convolve1d(counts, kernel, mode="nearest")
    variance = np.maximum(counts, 1) + scale * (_RIPPLE * counts) ** 2
    return response, response / np.sqrt(ndimage.convolve1d(variance, kernel**2, mode="nearest"))


def _is_highest(values: np.ndarray) -> np.ndarray:
    return values == ndimage.maximum_filter(values, size=3, mode="constant", cval=np.inf)


def _vertex(before: np.ndarray, at: np.ndarray, after: np.ndarray) -> np.ndarray:
    """How far a parabola through three points has its top from the middle one."""
    return (after - before) / np.maximum(2 * (2 * at - before - after), 1e-300)


def _typical_peak(counts: np.ndarray) -> tuple[float, float]:
    """The channel and the standard deviation of a typical peak.

    A Gaussian responds most to the filter whose scale is √2 times its standard deviation.
    """
    step = 2**0.25
    scales = _NARROWEST * step ** np.arange(np.log(max(len(counts), 64) / 24) / np.log(step) + 2)
    response, significance = np.stack([_curvature(counts, scale) for scale in scales], axis=1)
    rows, at = np.nonzero(_is_highest(response) & (significance > _SIGNIFICANT))
    if not len(at):
        raise _no_peaks(counts)
    between = _vertex(response[rows - 1, at], response[rows, at], response[rows + 1, at])
    sigmas = scales[rows] * step**between / np.sqrt(2)
    # Clusters of peaks and the Compton peak are wider than the detector's response.
    order = np.argsort(sigmas)
    votes = np.cumsum(np.log(significance[rows, at][order] / 3))
    sigma = float(sigmas[order][np.searchsorted(votes, 0.35 * votes[-1])])
    return float(np.median(at[np.abs(np.log(sigmas / sigma)) < 0.2])), sigma
