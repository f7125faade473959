"""A fit of a sum spectrum that lets the peaks and the continuum be a little unlike the model's.

Each way in which they may differ is one more column, with a normal prior. The spectrum settles
those that it can, so a right model loses little precision, and a wrong one gets wider errors.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack
from scipy.ndimage import correlate1d, uniform_filter1d

from xrfmap.physics import continuum
from xrfmap.physics.least_squares import non_negative

_SLOPE = np.array([-1, 9, -45, 0, 45, -9, 1]) / 60
_CURVATURE = np.array([2, -27, 270, -490, 270, -27, 2]) / 180
# For each kind of misfit, the deviation that all components share and that each has of its own.
_PRIORS = np.array(
    [
        (0.05, 0.01),  # a shift, in FWHM
        (0.05, 0.0),  # the same, growing along the range
        (0.08, 0.015),  # a relative change of width
        (0.05, 0.0),  # the same, growing along the range
        (0.05, 0.01),  # a short tail, as a share of the peak
        (0.03, 0.003),  # a long tail
        (0.0, 0.15),  # the relative strength of the lines above the main one, such as Kb
        (0.0, 0.3),  # and of those below it
        (0.5, 0.05),  # escape peaks, relative to their theoretical size
    ]
)
_TAILS_IN_FWHM = (0.8, 3.0)
_MOST_OWN = 48
_PILED_UP = 0.01
# Knots of the continuum's fine structure, in FWHM, and its size as a share of the continuum.
_FINE_SPACING, _MOST_FINE, _ROUGHNESS = 3.0, 60, 0.1
# What is left of a misfit understates it: some was fitted, and neighbouring bins err together.
_UNDERSTATED = 4.0
_LOOSE = 5.0
_RIDGE = 1e-9


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A sum spectrum in bins of about a quarter of a peak's width.

    Attributes
    ----------
    energy, width
        The keV of each bin, and the FWHM there in bins.
    smooth
        (bin, column): a stiff continuum; it may have no columns.
    escapes
        For each line of the crystal, its keV and the share of each bin's photons that lose it.
    """

    counts: np.ndarray
    energy: np.ndarray
    width: np.ndarray
    smooth: np.ndarray
    escapes: tuple[tuple[float, np.ndarray], ...]

    def summits(self, curves: np.ndarray) -> np.ndarray:
        """(2, column): the keV at which each of (bin, column) is highest, and the FWHM there."""
        tops = curves.argmax(axis=0)
        around = (tops + np.arange(-1, 2)[:, None]).clip(0, len(curves) - 1)
        before, top, after = np.take_along_axis(curves, around, axis=0)
        beyond = (after - before) / (2 * (2 * top - before - after) + 1e-300)
        step = np.gradient(self.energy)[tops]
        return np.array([self.energy[tops] + beyond * step, self.width[tops] * step])

    def escaped(self, peaks: np.ndarray) -> np.ndarray:
        """The escape peaks of (bin, column)."""
        found, last = np.zeros_like(peaks), len(peaks) - 1
        for loss, share in self.escapes:
            source = np.interp(self.energy + loss, self.energy, np.arange(last + 1))
            below, lost = source.astype(int), peaks * share[:, None]
            part = (source - below)[:, None]
            moved = lost[below] * (1 - part) + lost[np.minimum(below + 1, last)] * part
            found += moved * (source < last)[:, None]
        return found

    def piled(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The sums of a photon of each of two curves."""
        at = 2 * np.linspace(self.energy[0], self.energy[-1], 2 * len(first) - 1)
        return np.interp(self.energy, at, np.convolve(first, second), left=0, right=0)


class Fit:
    """`amounts` and their `covariance`, for the (bin, component) `peaks` of a spectrum.

    `loose` marks the parts of `peaks` whose shape is poorly known. Without `satellites`, escape
    and sum peaks stay in the residual.
    """

    def __init__(
        self, spectrum: Spectrum, peaks: np.ndarray, loose: np.ndarray, satellites: bool
    ) -> None:
        self.spectrum, self.peaks, self._loose = spectrum, peaks, loose
        counts, count = spectrum.counts, peaks.shape[1]
        local = np.maximum(uniform_filter1d(counts, 3), 0)
        free = np.hstack([peaks, spectrum.smooth])
        scale = 1 / np.sqrt(local + 1 + (0.03 * local) ** 2)
        start = non_negative(free * scale[:, None], counts * scale)
        level, self.sizes = spectrum.smooth @ start[count:], start[:count]
        in_peaks = peaks @ self.sizes
        if spectrum.smooth.size:
            level = np.maximum(level, np.percentile(local, 5))
        noise = np.maximum(free @ start, local - 3 * np.sqrt(local / 3)).clip(0) + 0.5

        self._shapes = _misfits(spectrum, peaks, satellites)
        effects = np.sqrt((1 / noise) @ self._shapes**2) * self.sizes * _PRIORS[:, 1:]
        chosen = np.argsort(-effects, axis=None)[: min(_MOST_OWN, np.count_nonzero(effects > 0.3))]
        self._own = kinds, owners = np.unravel_index(chosen, effects.shape)
        widths = len(counts) / np.median(spectrum.width)
        fine = continuum.splines(len(counts), min(round(widths / _FINE_SPACING) + 3, _MOST_FINE))
        piled = spectrum.piled(in_peaks, in_peaks) / (np.abs(counts).sum() + 1)
        self._matrix = np.column_stack(
            [
                free,
                fine * (_ROUGHNESS * level)[:, None],
                piled * _PILED_UP * (satellites and bool(spectrum.escapes)),
                (self._shapes @ self.sizes).T * _PRIORS[:, 0],
                self._shapes[kinds, :, owners].T * self.sizes[owners] * _PRIORS[kinds, 1],
            ]
        )
        self._free, self._piled = free.shape[1], free.shape[1] + fine.shape[1]

        span = 2 * round(0.5 * float(np.median(spectrum.width))) + 1
        self._nearby = uniform_filter1d(np.abs(peaks) * (1 + (_LOOSE - 1) * loose), span, axis=0)
        nearby, self.error, self.roughness = self._nearby @ self.sizes, 0.0, 0.0
        for attempt in range(3):
            self._solve(noise + (self.error * nearby) ** 2 + (self.roughness * level) ** 2)
            error, roughness = _left_over(self.residual, noise, nearby, level)
            if attempt == 2 or (error <= 1.3 * self.error and roughness <= 1.3 * self.roughness):
                break
            self.error, self.roughness = error, roughness
        self.amounts, self.covariance = self._x[:count], self._covariance[:count, :count]
        self.sigma = np.sqrt(np.diag(self.covariance))

    def _solve(self, variance: np.ndarray) -> None:
        self._weights = 1 / variance
        weighed = self._matrix * np.sqrt(self._weights)[:, None]
        gram = weighed.T @ weighed
        prior = (np.arange(len(gram)) >= self._free) | (np.diag(gram) == 0)
        gram[np.diag_indices_from(gram)] += prior + _RIDGE * np.diag(gram)
        root = lapack.dtrtri(np.linalg.cholesky(gram), lower=True)[0]
        self._root, self._covariance = root, root.T @ root
        self._x = root @ ((self.spectrum.counts * self._weights) @ self._matrix) @ root
        self.residual = self.spectrum.counts - self._matrix @ self._x

    def with_satellites(self) -> "Fit":
        return Fit(self.spectrum, self.peaks, self._loose, satellites=True)

    @cached_property
    def main_peaks(self) -> np.ndarray:
        """(2, component): the energy and the FWHM of each one's highest peak, in keV."""
        return self.spectrum.summits(self.peaks)

    @property
    def continuum(self) -> np.ndarray:
        part = slice(len(self.amounts), self._piled)
        return self._matrix[:, part] @ self._x[part]

    @property
    def sum_peaks(self) -> np.ndarray:
        return self._matrix[:, self._piled] * self._x[self._piled]

    def added(self, rows: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each of the (candidate, bin) `rows`, which may be sparse, were it fitted too: its
        amount, that amount's deviation, and the amounts of components that a unit of it replaces.
        """
        overlaps = rows @ (self._matrix * self._weights[:, None]) @ self._root.T
        whole = (rows * rows) @ self._weights
        own = np.maximum(whole - np.einsum("ij,ij->i", overlaps, overlaps), _RIDGE * whole + 1e-300)
        replaced = overlaps @ self._root[:, : len(self.amounts)]
        return rows @ (self.residual * self._weights) / own, own**-0.5, replaced

    def leaks(self, responses: np.ndarray) -> np.ndarray:
        """(component, neighbour): the most that a count of the neighbour may add by its misfit.

        `responses` (component, bin) take a spectrum to the components' counts.
        """
        kinds, count, first = len(_PRIORS), len(self.amounts), self._piled + 1
        # (component, kind, column): how the columns with priors make up each component's misfit.
        parts = np.zeros((count, kinds, len(self._x) - first))
        parts[:, :, :kinds] = np.diag(_PRIORS[:, 0])
        kind, owner = self._own
        parts[owner, kind, kinds + np.arange(len(kind))] = _PRIORS[kind, 1]
        unseen = np.tile(_PRIORS[:, 1] ** 2, (count, 1))
        unseen[owner, kind] = 0
        spread = parts @ self._covariance[first:, first:] @ parts.transpose(0, 2, 1)
        spread += unseen[:, :, None] * np.eye(kinds)
        effects = (responses @ self._shapes).transpose(2, 1, 0)
        seen = np.einsum("jik,jk->ij", effects, parts @ self._x[first:])
        variance = np.einsum("jik,jik->ij", effects @ spread, effects).clip(0)
        variance += self.error**2 * (responses**2 @ self._nearby**2)
        # A misfit is not the same all over a map.
        return seen + np.abs(seen) / 2 + 3 * np.sqrt(variance)


def _misfits(spectrum: Spectrum, peaks: np.ndarray, satellites: bool) -> np.ndarray:
    """(kind, bin, component), in the order of `_PRIORS`."""
    width, bins = spectrum.width[:, None], np.arange(len(peaks))[:, None]
    along = 2 * bins / len(peaks) - 1
    shifted = correlate1d(peaks, _SLOPE, axis=0, mode="nearest") * width
    widened = correlate1d(peaks, _CURVATURE, axis=0, mode="nearest") * (width / 2.355) ** 2
    tails = []
    for slope in np.median(width) * np.array(_TAILS_IN_FWHM):
        tail = np.exp(-np.arange(min(round(6 * slope), len(peaks)) + 1) / slope)
        origin = -(len(tail) // 2)
        tails.append(correlate1d(peaks, tail / tail.sum(), axis=0, mode="constant", origin=origin))
    tops = peaks.argmax(axis=0)
    above = (bins - tops) / spectrum.width[tops]
    others = [peaks * (side * above - 1).clip(0, 1) for side in (1, -1)]
    escaped = spectrum.escaped(peaks) if satellites else 0 * peaks
    return np.stack([shifted, shifted * along, widened, widened * along, *tails, *others, escaped])


def _left_over(
    residual: np.ndarray, noise: np.ndarray, nearby: np.ndarray, level: np.ndarray
) -> tuple[float, float]:
    """The misfit beyond noise, as shares of the peaks and of the continuum."""
    share = nearby / (nearby + noise)
    beyond = np.maximum(np.abs(residual) - 2.5 * np.sqrt(noise), 0) @ share
    error = beyond / (nearby @ share + 1) if beyond > 2 * np.sqrt(noise.max()) else 0.0
    # 0.455 is the median of a squared normal deviate.
    excess = ((residual**2 / 0.455 - 1.5 * noise) / (level + 1) ** 2)[level > nearby]
    roughness = np.sqrt(max(np.median(excess), 0)) if excess.size else 0.0
    return _UNDERSTATED * float(error), _UNDERSTATED / 2 * float(roughness)
