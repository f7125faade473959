"""Check whether a fit's columns describe a sum spectrum, or would on another energy scale."""

from dataclasses import dataclass

import numpy as np

from xrfmap.physics import continuum
from xrfmap.physics.least_squares import non_negative_solver

# Shares of the counts in peaks. Beyond the first a fit is wrong whatever the cause. Beyond the
# second it is wrong if another scale leaves less than _BETTER of the misfit.
_HOPELESS, _NOTICEABLE = 0.2, 0.06
_BETTER = 0.6
_GAINS = np.linspace(-0.06, 0.06, 49)
_SHIFTS_IN_FWHM = np.linspace(-2, 2, 33)
_NOISE_ALLOWED = 2.0


@dataclass(frozen=True)
class Agreement:
    """How well the columns describe a spectrum.

    `unexplained` is the misfit beyond noise, as a share of the counts in peaks. `fault` words it
    for the user if it is too large, and `off_scale` says that another energy scale would fit.
    """

    unexplained: float
    fault: str = ""
    off_scale: bool = False

    @property
    def agrees(self) -> bool:
        return not self.fault


def rebinned(counts: np.ndarray, edges: np.ndarray, new_edges: np.ndarray) -> np.ndarray:
    """Redistribute counts from bins with `edges` to bins with `new_edges`."""
    return np.diff(np.interp(new_edges, edges, np.concatenate([[0], np.cumsum(counts)])))


def judge(counts: np.ndarray, peaks: np.ndarray, zero: float) -> Agreement:
    """Fit `peaks` and a continuum to `counts`, and rate the fit. `zero` is the index of 0 keV.

    Chi-square would not do: it grows with the counts, and any real map has enough of them to
    reject its model. This asks how much of the spectrum is in the wrong place.
    """
    width, lines = continuum.peak_width(peaks), peaks.shape[1]
    matrix = np.hstack([peaks, continuum.smooth_columns(peaks)])
    solve = non_negative_solver(matrix)
    bins = np.arange(0, len(counts), max(1, round(width / 3)))

    def misfit(counts: np.ndarray) -> float:
        x = solve(counts)
        seen, fitted = np.add.reduceat([counts, matrix @ x], bins, axis=1)
        noise = np.sqrt(np.maximum(np.maximum(seen, fitted), 0) + 1)
        beyond = np.maximum(np.abs(seen - fitted) - _NOISE_ALLOWED * noise, 0)
        in_peaks = x[:lines].sum() + np.maximum(seen - fitted, 0).sum()
        # A count in the wrong place is missing from one bin and too many in another.
        return float(beyond.sum() / 2 / (in_peaks + 0.01 * np.abs(seen).sum() + 1))

    unexplained = misfit(counts)
    if unexplained < _NOTICEABLE:
        return Agreement(unexplained)
    edges = np.arange(len(counts) + 1) - 0.5
    trials = {
        f"about {abs(gain):.1%} {_side(gain)}": edges + gain * (edges - zero) for gain in _GAINS
    } | {f"about {abs(by):.1f} channels {_side(by)}": edges + by for by in _SHIFTS_IN_FWHM * width}
    # The ends are continued, so that a trial does not make an edge of its own.
    margin = int(max(np.abs(moved - edges).max() for moved in trials.values())) + 1
    wide = np.pad(counts, margin, mode="edge"), np.arange(-margin, len(counts) + margin + 1) - 0.5
    misfits = {name: misfit(rebinned(*wide, moved)) for name, moved in trials.items()}
    best = min(misfits, key=lambda name: misfits[name])
    share = min(unexplained, 1.0)
    fault = f"{share:.0%} of the counts in peaks are unexplained"
    if misfits[best] < min(_BETTER * unexplained, _HOPELESS):
        return Agreement(share, f"{fault}, and the peaks lie {best} than expected", off_scale=True)
    return Agreement(share, fault if unexplained > _HOPELESS else "")


def _side(change: float) -> str:
    return "higher" if change > 0 else "lower"
