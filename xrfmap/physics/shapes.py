"""The detector's response: peaks with their tails and step, and the Compton peak."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import erfc, erfcx

from xrfmap.physics.emission import Emission
from xrfmap.physics.model import Compton, PeakShape, Resolution

FWHM_PER_SIGMA = 2 * math.sqrt(2 * math.log(2))
PAIR_ENERGY = 0.00385  # keV for an electron-hole pair: the constant in PyMca's Fano factor
ELECTRON_KEV = 511.0
_REACH = 8.0  # standard deviations beyond which a Gaussian is nothing
_ROOT_2 = math.sqrt(2)


def sigma(resolution: Resolution, energy: np.ndarray | float) -> np.ndarray:
    """The standard deviation of a peak, in keV."""
    statistical = PAIR_ENERGY * resolution.fano * np.maximum(energy, 0)
    return np.sqrt((resolution.noise / FWHM_PER_SIGMA) ** 2 + statistical)


def centres(emission: Emission, compton: Compton) -> np.ndarray:
    """The keV at which a column's peaks appear, after any shift or Compton loss."""
    if not emission.compton:
        return emission.energies + emission.shifts
    loss = emission.energies / ELECTRON_KEV * (1 - math.cos(math.radians(compton.angle)))
    return emission.energies / (1 + loss) + emission.shifts


def render(
    emissions: Sequence[Emission],
    axis: np.ndarray,
    resolution: Resolution,
    shape: PeakShape,
    compton: Compton,
) -> np.ndarray:
    """Compute the (channel, column) counts per keV at the energies of `axis`, which ascend."""
    # A peak narrower than this could fall between two channels.
    narrowest = 0.4 * (axis[-1] - axis[0]) / (len(axis) - 1)
    columns = np.zeros((len(emissions), len(axis)))
    for column, emission in zip(columns, emissions, strict=True):
        at = centres(emission, compton)
        width = sigma(resolution, at if emission.compton else emission.energies)
        width = np.maximum(width + emission.widenings, narrowest)[:, None]
        if emission.compton:
            column[:] = emission.weights @ _compton(axis, at[:, None], width, compton)
        elif len(at):
            _add_peaks(column, axis, at[:, None], width, emission, shape)
    return columns.T


def _add_peaks(
    column: np.ndarray,
    axis: np.ndarray,
    at: np.ndarray,
    width: np.ndarray,
    emission: Emission,
    shape: PeakShape,
) -> None:
    """Add Hypermet peaks. Each is worked out in full only near its centre, which is far faster."""
    weights = emission.weights
    first = np.searchsorted(axis, at - _REACH * width)
    span = int((np.searchsorted(axis, at + _REACH * width) - first).max())
    near = first + np.arange(span)
    distance = axis[np.minimum(near, len(axis) - 1)] - at
    values = _gaussian(distance, width)
    if shape.step:
        level = shape.step * emission.steps[:, None] * _gaussian(0.0, width)
        values += level * erfc(distance / (_ROOT_2 * width)) / 2
        ends = np.bincount(first[:, 0], level[:, 0] * weights, len(axis) + 1)
        column += np.cumsum(ends[::-1])[::-1][1:]
    for area, slope in ((shape.tail, shape.tail_slope), (shape.long_tail, shape.long_tail_slope)):
        if area:
            values += area * _tail(distance, width, slope)
            # Further down, the tail is a plain exponential.
            below = np.arange(first.max()) < first
            decay = (axis[: below.shape[1]] - at) / slope + (width / slope) ** 2 / 2
            far = np.exp(decay, out=np.zeros(below.shape), where=below & (decay < 0))
            column[: below.shape[1]] += area / slope * (weights @ far)
    column += np.bincount(near.ravel(), (values * weights[:, None]).ravel(), len(axis))[: len(axis)]


def _gaussian(distance: np.ndarray | float, width: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * (distance / width) ** 2) / (width * math.sqrt(2 * math.pi))


def _tail(distance: np.ndarray, width: np.ndarray, slope: float) -> np.ndarray:
    """An exponential of unit area below the centre, blurred by the detector."""
    edge = (distance / width + width / slope) / _ROOT_2
    # Each form overflows on one side of the edge.
    above = np.exp(-0.5 * (distance / width) ** 2) * erfcx(np.maximum(edge, 0))
    below = np.exp(np.minimum(distance / slope + (width / slope) ** 2 / 2, 0)) * erfc(edge)
    return np.where(edge > 0, above, below) / (2 * slope)


def _compton(axis: np.ndarray, at: np.ndarray, width: np.ndarray, shape: Compton) -> np.ndarray:
    """Van Gysel's shape, exactly as MAPS and PyXRF compute it, so that their parameters hold."""
    distance = axis - at

    def tail(distance: np.ndarray, slope: float) -> np.ndarray:
        edge = (distance / width + 1 / slope) / _ROOT_2
        decay = np.minimum(distance, 0) / (slope * width) + 1 / (2 * slope**2)
        scaled = np.where(edge > 0, erfcx(np.maximum(edge, 0)), erfc(edge))
        return np.exp(decay - np.maximum(edge, 0) ** 2) * scaled / (2 * slope * width)

    values = _gaussian(distance, width * shape.broadening)
    if shape.step:
        values += shape.step * erfc(distance / (_ROOT_2 * width)) / (2 * at)
    if shape.tail:
        values += shape.tail * tail(distance, shape.tail_slope)
    if shape.high_tail:
        values += shape.high_tail * tail(-distance, shape.high_tail_slope)
    return values / (1 + shape.step + shape.tail + shape.high_tail)
