"""The peaks of a sum spectrum that its columns leave out, and what they may be."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy.sparse import csr_array

from xrfmap.physics.look_alikes import ALIKE, Groups, rarity
from xrfmap.physics.misfit import Fit, Spectrum
from xrfmap.physics.shapes import FWHM_PER_SIGMA

SIGNIFICANT = 5.0
_MOST_PEAKS, _MOST_CANDIDATES = 16, 4
# What an explanation must take off chi-squared beyond another's: by the element's rarity, for a
# group's second line, for a peak that has no name, and for a hump of each width in FWHM.
_BY_RARITY, _SECOND_LINE, _NAMELESS = (2.0, 7.0, 15.0), 8.0, 30.0
_HUMPS, _HUMP = (1.8, 3.0), 6.0
# However many counts a peak has, its shape is worth no more chi-squared than this.
_BEST_EVIDENCE = 200.0
_RUNNER_UP = 20.0
# The largest escape peak relative to theory, and the largest share of photons that pile up.
_MOST_ESCAPE, _MOST_PILED = 3.0, 0.2


@dataclass(frozen=True, eq=False)
class Peak:
    """`column` sums to 1 and has the other lines of the first of `candidates` too.

    `share` of it is what the fit lacks: 0 for a hump of the continuum, which is no peak.
    """

    energy: float
    column: np.ndarray
    candidates: tuple[str, ...]
    share: float


@dataclass(frozen=True, eq=False)
class _Explanation:
    name: str
    column: np.ndarray
    cost: float
    share: float = 1.0


def search(
    spectrum: Spectrum,
    peaks: np.ndarray,
    loose: np.ndarray,
    names: list[str],
    groups: Groups | None,
) -> tuple[list[Peak], Fit]:
    """What `peaks` leave out, and the fit whose last components are those."""
    found: list[Peak] = []
    trials = _gaussians(spectrum.width)
    while True:
        fit = Fit(spectrum, peaks, loose, satellites=False)
        amounts, sigma, _ = fit.added(trials)
        if len(found) == _MOST_PEAKS or (amounts / sigma).max() < SIGNIFICANT:
            return found, fit
        found.append(peak := _explained(fit, amounts / sigma, names, groups))
        names = [*names, peak.candidates[0] if peak.candidates else ""]
        peaks = np.column_stack([peaks, peak.column])
        loose = np.column_stack([loose, np.full(len(loose), not peak.share)])


def _gaussians(width: np.ndarray) -> csr_array:
    """(peak, bin): a peak in each bin."""
    bins, reach = len(width), int(1.5 * width.max()) + 1
    distance = np.arange(-reach, reach + 1)
    at = np.arange(bins)[:, None] + distance
    values = np.exp(-0.5 * (distance * FWHM_PER_SIGMA / width[:, None]) ** 2)
    values *= (at >= 0) & (at < bins)
    starts = np.arange(bins + 1) * len(distance)
    return csr_array((values.ravel(), at.clip(0, bins - 1).ravel(), starts), (bins, bins))


def _explained(fit: Fit, deviations: np.ndarray, names: list[str], groups: Groups | None) -> Peak:
    """The peak at the largest of each bin's `deviations`."""
    axis = fit.spectrum.energy
    energy, width = fit.spectrum.summits(deviations[:, None])[:, 0].tolist()

    def gaussian(widths: float) -> np.ndarray:
        return np.exp(-0.5 * ((axis - energy) * FWHM_PER_SIGMA / (widths * width)) ** 2)

    # Of a peak that an end of the range cuts, neither the width nor the place can be told.
    is_inside = axis[0] + width / 2 < energy < axis[-1] - width / 2
    options = [_Explanation("", gaussian(1), _NAMELESS if groups else 0.0, is_inside)]
    options += [_Explanation("", gaussian(widths), _HUMP, 0.0) for widths in _HUMPS]
    if groups and is_inside:
        counts = fit.added(options[0].column[None])[0][0] * options[0].column.sum()
        options += _elements(fit, names, groups, energy, width, counts)
        options += _satellites(fit, names, groups, energy, width, counts)
        if groups.beam and abs(groups.beam.highest - energy) < width and not groups.model.tube:
            options.append(_Explanation("elastic", gaussian(1), 0.0))
    amounts, sigma, _ = fit.added(np.array([option.column for option in options]))
    gains = (amounts / sigma).clip(0) ** 2
    gains *= min(_BEST_EVIDENCE / gains.max(), 1)
    losses = np.array([option.cost for option in options]) - gains
    if gains[1:3].max() < gains[0] + _HUMP:
        losses[1:3] = np.inf
    ranked = [options[i] for i in np.argsort(losses) if losses[i] < losses.min() + _RUNNER_UP]
    best = ranked[0]
    named = [option.name for option in ranked if option.name and best.share]
    column = best.column / best.column.sum()
    return Peak(energy, column, tuple(named[:_MOST_CANDIDATES]), float(best.share))


def _elements(
    fit: Fit, names: list[str], groups: Groups, energy: float, width: float, counts: float
) -> list[_Explanation]:
    options = {}
    here = np.abs(fit.spectrum.energy - energy) < width
    for line in (1, 0):
        for group in groups.near(energy, width, line):
            column = groups.column(group)
            if str(group) in names or not column[here].sum() > 0.05 * column.sum():
                continue
            if groups.lacks_deeper_shell(group, counts / column[here].sum(), fit, names):
                continue
            known = any(name.startswith(f"{group.symbol}_") for name in names)
            cost = _BY_RARITY[0 if known else rarity(group)] + line * _SECOND_LINE
            # A second line is left over only where a fitted component has taken the first.
            share = column[here].sum() / column.sum() if line else 1.0
            options[group] = _Explanation(str(group), column, cost, share)
    return list(options.values())


def _satellites(
    fit: Fit, names: list[str], groups: Groups, energy: float, width: float, counts: float
) -> list[_Explanation]:
    """The escape and sum peaks of strong components that could be `counts` at `energy`."""
    spectrum, sizes, at = fit.spectrum, fit.sizes, fit.main_peaks[0]
    single = [i for i, name in enumerate(names) if name and not {"+", " "} & set(name)]
    strong = sorted(single, key=lambda i: -sizes[i])[:8]
    options = []
    for i in strong:
        if any(abs(at[i] - loss - energy) < ALIKE * width for loss, _ in spectrum.escapes):
            column = spectrum.escaped(fit.peaks[:, [i]])[:, 0]
            if counts < _MOST_ESCAPE * sizes[i] * column.sum():
                options.append(_Explanation(f"{names[i]} escape", column, 0.0))
    for i, j in combinations_with_replacement(strong, 2):
        pairs = sizes[i] * sizes[j] * (1 if i == j else 2) / (sizes.sum() + 1)
        if abs(at[i] + at[j] - energy) < ALIKE * width and counts < _MOST_PILED * pairs:
            column = spectrum.piled(fit.peaks[:, i], fit.peaks[:, j])
            options.append(_Explanation(f"{names[i]}+{names[j]}", column, 1.0))
    return [option for option in options if option.name not in names]
