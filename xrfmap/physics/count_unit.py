"""Estimate the value of one count in spectra that were scaled before they were saved.

Two things tell it: the step of the lattice (evenly spaced values) that a spectrum lies on, and the
noise between its channels. A lattice is exact, but rounding and interpolation make one too, so the
noise must confirm it. The scatter between pixels is of no use, since the sample varies too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

Array = Any

# The relative error of a value that was computed in float32.
_ROUNDING = 2.0**-22
# Beyond this many counts in a channel, what looks like noise is rounding.
_MOST_COUNTS = 1e9
# The pixels whose noise is asked to confirm a lattice.
_CONFIRMING = 128
# The least share of the noise in pairs of channels that linear interpolation leaves.
_LEFT_BY_INTERPOLATION = 0.55
# How closely the noise gives the unit at best, however many spectra there are.
_TOLERANCE = 0.12


@dataclass(frozen=True, eq=False)
class CountUnit:
    """What one count is worth in some spectra.

    Attributes
    ----------
    value
        The variance of a sum over a peak's width, divided by that sum, in a typical pixel. It is
        exactly 1 for whole numbers, and wherever the spectra do not clearly say otherwise.
    each
        The same for each pixel, NaN where it cannot be told. None for whole numbers.
    stepped
        Whether each spectrum lies on a lattice of its own, so that `of_each` applies.
    """

    value: float = 1.0
    each: np.ndarray | None = None
    stepped: bool = False


def find(spectra: np.ndarray) -> CountUnit:
    """Estimate the value of one count in one detector's finite (pixel, channel) spectra."""
    if spectra.dtype.kind != "f" or _whole(spectra):
        return CountUnit()
    # A floor that was added to keep zeros off a logarithmic scale has no noise.
    if (floor := spectra.min()) > 0 and 0.01 < (spectra == floor).mean() < 1:
        spectra = spectra - floor
    lit = np.flatnonzero(spectra.any(axis=1))
    if _lattice_is_of_counts(spectra[lit[:: len(lit) // _CONFIRMING + 1]]):
        steps = _steps(np, spectra)
        value = float(np.nanmedian(steps))
        stepped = bool(np.nanmax(steps) > 1.01 * np.nanmin(steps))
        return CountUnit(1.0 if abs(value - 1) < 0.005 else value, steps, stepped)
    noise = _noise(spectra)
    if noise is None:
        return CountUnit(1.0, np.full(len(spectra), np.nan))
    return CountUnit(1.0 if noise.allows(1.0) else noise.value, noise.each)


def of_each(xp: ModuleType, spectra: Array, typical: float) -> Array:
    """The value of one count in each `stepped` (..., channel) spectrum; `typical` where unclear."""
    steps = _steps(xp, spectra.reshape(-1, spectra.shape[-1]))
    return xp.where(xp.isnan(steps), typical, steps).astype(xp.float32).reshape(spectra.shape[:-1])


def _whole(spectra: np.ndarray) -> bool:
    """Whether the spectra hold nothing but whole numbers, and not just by float32's rounding."""
    batches = _batches(np, spectra)
    if not all(np.array_equal(batch, batch.round()) for batch in batches):
        return False
    # From 2**23 on, float32 has nothing but whole numbers.
    return (
        any(((batch > 0) & (batch < np.float32(2**23))).any() for batch in batches)
        or not spectra.any()
    )


def _batches(xp: ModuleType, spectra: Array) -> list[Array]:
    """Split the pixels into runs whose scratch arrays fit a core's cache, or fill a GPU launch."""
    count = max(1, (2**16 if xp is np else 2**23) // max(spectra.shape[1], 1))
    return [spectra[start : start + count] for start in range(0, max(len(spectra), 1), count)]


def _steps(xp: ModuleType, spectra: Array) -> Array:
    """The step of each spectrum's lattice, or NaN."""
    steps = []
    with np.errstate(all="ignore"):
        for batch in _batches(xp, spectra):
            values = batch.astype(xp.float32, copy=False)
            step = _single_count(xp, values)
            others = xp.isnan(step)
            if others.any():
                step[others] = _smallest_gap(xp, values[others])
            steps.append(step)
    return xp.concatenate(steps).astype(xp.float64)


def _single_count(xp: ModuleType, spectra: Array) -> Array:
    """Each spectrum's least positive value if all its others are multiples of it, or NaN."""
    # Read as unsigned integers, positive floats keep their order, and 0 - 1 wraps to the top.
    one = xp.uint32(1)
    least = ((spectra.view(xp.uint32) - one).min(axis=1) + one).view(xp.float32)
    counts = spectra / least[:, None]
    # Very few counts may all have come in twos, and very many are whole by rounding.
    telling = (counts.sum(axis=1) > 3.5) & (counts.max(axis=1) * _ROUNDING < 0.02)
    counts -= xp.rint(counts)
    whole = xp.abs(counts, out=counts).max(axis=1) < 0.02
    return xp.where(telling & whole & (least > 0), least, xp.float32(np.nan))


def _smallest_gap(xp: ModuleType, spectra: Array) -> Array:
    """The step of which the small gaps between each spectrum's values are multiples, or NaN."""
    values = xp.sort(spectra, axis=1)
    gaps = xp.diff(values, axis=1, prepend=values[:, :1])
    rounding = 4 * _ROUNDING * xp.abs(values)
    least = xp.where(gaps > rounding, gaps, xp.float32(np.inf)).min(axis=1, keepdims=True)
    multiples = gaps / least
    whole = xp.rint(multiples)
    small = (whole >= 1) & (whole <= 8) & (rounding < least)
    fits = (xp.abs(multiples - whole) * small).max(axis=1) < 0.15
    step = (gaps * small).sum(axis=1) / (whole * small).sum(axis=1)
    return xp.where(fits & (small.sum(axis=1) >= 8), step, xp.float32(np.nan))


def _lattice_is_of_counts(spectra: np.ndarray) -> bool:
    """Whether most spectra lie on a lattice, and are as noisy as if its step were one count."""
    steps = _steps(np, spectra)
    found = np.isfinite(steps)
    if found.mean() <= 0.5:
        return False
    counts = spectra[found] / steps[found, None]
    noise = _noise(counts)
    # Counts that were shifted by a simple fraction of a channel lie on such a lattice too.
    parts = 1 / np.median(steps[found])
    is_fraction = parts > 1.5 and np.isclose(parts, round(parts), rtol=1e-3)
    # Where peaks crowd every wider window, single channels may still show the noise. They cannot
    # tell the coarsest fractions from a shift, which hides most of it.
    if noise is None and not (is_fraction and parts < 4.5):
        noise = _Windows(counts).noise()
    return noise is not None and noise.allows(1.0) and not (is_fraction and noise.allows(parts))


@dataclass(frozen=True, eq=False)
class _Noise:
    """A spectrum's variance over its counts, the relative error of that, and the same by pixel."""

    value: float
    error: float
    each: np.ndarray

    def allows(self, unit: float) -> bool:
        """Whether this noise is consistent with one count being worth `unit`."""
        return bool(abs(np.log(self.value / unit)) < np.hypot(_TOLERANCE, 3 * self.error))


def _noise(spectra: np.ndarray) -> _Noise | None:
    """The noise of wide sums of channels, or None if it is not that of scaled counts."""
    if np.count_nonzero(spectra < 0) > 0.01 * spectra.size:
        return None
    pairs = _paired(spectra.astype(np.result_type(spectra, np.float32), copy=False))
    narrow, wide = _Windows(pairs), _Windows(_paired(pairs))
    noise = _widened(narrow.noise(), wide.noise())
    if noise is None or noise.value * _MOST_COUNTS < float(spectra.max()):
        return None
    # What is left of a continuum after a baseline was subtracted is noisier than the peaks.
    if (on_peaks := narrow.noise(highest=0.1)) is None:
        return noise
    bounds = [
        replace(on_peaks, value=on_peaks.value / _LEFT_BY_INTERPOLATION),
        _widened(on_peaks, wide.noise(highest=0.1)),
    ]
    quieter = any(b and b.value < noise.value and not b.allows(noise.value) for b in bounds)
    return None if quieter else noise


def _paired(spectra: np.ndarray) -> np.ndarray:
    return spectra[:, :-1:2] + spectra[:, 1::2]


def _widened(narrow: _Noise | None, wide: _Noise | None) -> _Noise | None:
    """Extrapolate the noise to very wide bins, from that of some bins and of bins twice as wide.

    Interpolation shares counts across a bin's edges, so the noise that it hides is inversely
    proportional to the bin's width. A steeper rise than it can cause is that of peaks.
    """
    if narrow is None or wide is None or not 0.6 < wide.value / narrow.value < 2:
        return None
    value = max(2 * wide.value - narrow.value, wide.value)
    error = np.hypot(2 * wide.error * wide.value, narrow.error * narrow.value) / value
    return _Noise(value, error, narrow.each * (value / narrow.value))


class _Windows:
    """For each run of five bins: its squared fourth difference, and that of plain counts."""

    def __init__(self, spectra: np.ndarray) -> None:
        # Scaled so that float32 holds their squares. Empty bins at either end tell nothing.
        self.scale = abs(float(spectra.sum(dtype=np.float64))) / max(spectra.size, 1) or 1.0
        filled = np.flatnonzero(spectra.any(axis=0))
        spectra = spectra[:, filled[0] : filled[-1] + 1] if len(filled) else spectra
        spectra = (spectra / self.scale).astype(np.float32, copy=False)
        count = max(spectra.shape[1] - 4, 0)
        a, b, middle, d, e = (spectra[:, k : k + count] for k in range(5))
        outer, inner = a + e, b + d
        # A fourth difference, which a smooth continuum does not pass.
        plain, total = outer - 4 * inner + 6 * middle, outer + inner + middle
        self.level = total.mean(axis=0)
        # Where the spectra share a shape, such as a peak's, the difference is made blind to it.
        shared = (plain.sum(axis=0) ** 2 > 9 * (plain**2).sum(axis=0)) & (self.level > 0)
        lean = np.divide(
            plain.mean(axis=0), self.level, out=np.zeros_like(self.level), where=shared
        )
        self.squares = (plain - lean * total) ** 2
        expected = (1 - lean) ** 2 * outer + (4 + lean) ** 2 * inner + (6 - lean) ** 2 * middle
        self.expected = np.maximum(expected, 0)

    def noise(self, highest: float = 1.0) -> _Noise | None:
        """The noise in the `highest` share of the windows, without those that a peak disturbs."""
        with np.errstate(all="ignore"):
            rough = self.squares.sum(axis=1) / self.expected.sum(axis=1)
            if not np.isfinite(rough).any():
                return None
            # A spectrum that was divided by the I0 of a lost beam would outweigh all others.
            usual = (rough <= 4 * np.median(rough[np.isfinite(rough)])).astype(np.float32)
            total = (usual @ self.expected).astype(np.float64)
            lowest = np.quantile(self.level, 1 - highest)
            used = np.flatnonzero((total > 0) & (self.level >= lowest))
            total, ratios = total[used], (usual @ self.squares)[used] / total[used]
            spread = 2 * (usual @ self.expected**2)[used] / total**2
            value, kept = ratios.max(initial=0), np.ones(len(used), bool)
            for _ in range(40):
                if kept.sum() < 8 or not value > 0:
                    return None
                # A ratio's relative variance: that of normal noise, and more where counts are few.
                variance = spread + 26 * value / total
                value, before = np.average(ratios[kept], weights=1 / variance[kept]), value
                loud = np.zeros(len(self.level))
                loud[used] = ratios > value * (1.4 + 5 * np.sqrt(variance))
                # Beside a window that a peak clearly disturbs, it disturbs others less clearly.
                kept = np.convolve(loud, np.ones(5), "same")[used] == 0
                if abs(value - before) < 1e-3 * value:
                    break
            weights = np.zeros_like(self.level)
            weights[used] = kept / (variance * total)
            each = (self.squares @ weights) / (self.expected @ weights)
        # Neighbouring windows share most of their bins: only one in 2.6 counts as independent.
        error = float(np.sqrt(2.6 / (kept / variance).sum()))
        return _Noise(float(value) * self.scale, error, each.astype(np.float64) * self.scale)
