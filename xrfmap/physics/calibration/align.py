"""Bring the spectra of several detectors onto the channels of one of them."""

import numpy as np
from scipy import ndimage
from scipy.optimize import minimize

from xrfmap.fields import Calibration

_WIDEST_STRETCH = 1.3
_WIDEST_SHIFT = 12  # standard deviations of a peak


def mapping(
    spectrum: np.ndarray, reference: np.ndarray, sigma: float, guess: Calibration
) -> Calibration:
    """Find the linear map from the channels of `reference` to the matching ones of `spectrum`."""
    ours, theirs = (_peaks_only(counts, sigma) for counts in (spectrum, reference))
    every = np.arange(len(reference))
    # The noise peak near channel 0 follows the electronics' thresholds, not the energy scale.
    at = np.flatnonzero((np.abs(theirs) > 0.02 * theirs.max()) & (every > 12 * sigma))
    at = at[:: max(1, int(sigma / 2))] if len(at) else every

    def likeness(shift: np.ndarray | float, stretch: float) -> np.ndarray:
        moved = np.interp(shift + stretch * at, every, ours, left=0, right=0)
        return moved @ theirs[at] / np.maximum(np.linalg.norm(moved, axis=-1), 1e-150)

    shifts = guess.offset + sigma * np.arange(-_WIDEST_SHIFT, _WIDEST_SHIFT + 1)
    step = sigma / max(at[-1], 1)
    stretches = guess.gain * np.exp(
        np.arange(-np.log(_WIDEST_STRETCH), np.log(_WIDEST_STRETCH), step)
    )
    grid = np.array([likeness(shifts[:, None], stretch) for stretch in stretches])
    # One peak alone fits any shift with some stretch: lean towards no shift.
    lean = 1e-3 * grid.max() / sigma
    row, column = np.unravel_index(
        (grid - lean * np.abs(shifts - guess.offset)).argmax(), grid.shape
    )

    def line(x: np.ndarray) -> tuple[float, float]:
        return float(shifts[column] + x[0] * sigma), float(stretches[row] + x[1] * step)

    best = minimize(
        lambda x: lean * abs(line(x)[0] - guess.offset) - likeness(*line(x)),
        np.zeros(2),
        method="Nelder-Mead",
        options={"initial_simplex": [[0, 0], [0.5, 0], [0, 0.5]], "xatol": 1e-3},
    )
    return Calibration(*line(best.x))


def _peaks_only(counts: np.ndarray, sigma: float) -> np.ndarray:
    root = np.sqrt(counts)
    return ndimage.gaussian_filter1d(root, sigma / 2) - ndimage.gaussian_filter1d(root, 2.5 * sigma)


def resampled(spectrum: np.ndarray, line: Calibration) -> np.ndarray:
    """Resample `spectrum` onto the reference's channels, by the `line` that `mapping` found."""
    edges = np.arange(len(spectrum) + 1) - 0.5
    return np.diff(np.interp(line.energy(edges), edges, np.append(0, np.cumsum(spectrum))))
