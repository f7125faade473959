"""Tell whether a spectrum's peaks agree with the energy scale that its file or model states."""

from dataclasses import dataclass

import numpy as np

from xrfmap.fields import Calibration
from xrfmap.physics import shapes
from xrfmap.physics.calibration.candidates import COMMON, OCCASIONAL, Candidate
from xrfmap.physics.calibration.guesses import log_prior, visible_peaks
from xrfmap.physics.calibration.peaks import Peaks, last_peaks

_LOWEST_KEV = 0.9
_STRONG = 0.05  # of the tallest peak
# How far a peak may lie from its line: in keV, or in its standard deviations if that is more.
_NEAR_KEV, _NEAR_SIGMAS = 0.025, 0.35
# Two peaks can fall on lines by chance, and so can three on those of unusual elements.
_FEWEST_GROUPS, _FEWEST_COMMON = 3, 2
_LEAST_PRIOR = -8.0


@dataclass(frozen=True)
class Confirmation:
    """The `groups` whose lines confirm a scale.

    `scatter` is the keV of a strong last peak that is no line of theirs, if there is one.
    """

    groups: tuple[str, ...]
    scatter: float | None


def confirmation(
    counts: np.ndarray, peaks: Peaks, scale: Calibration, candidates: list[Candidate]
) -> Confirmation | None:
    """What confirms `scale`; None unless every strong peak below the scatter lies on a line.

    It does not rely on the beam's energy, so that a wrong one does not cost the scale too.
    """
    if log_prior(scale.offset, scale.gain, peaks) < _LEAST_PRIOR:
        return None
    last = last_peaks(counts, peaks)
    # Pile-up may leave weak peaks beyond the scatter.
    strong = last[np.isin(last, peaks.channels[peaks.heights >= _STRONG * peaks.heights.max()])]
    ends = dict.fromkeys(scale.energy([*last[:1], *strong[:1]]).tolist() or [np.inf])
    return next(filter(None, (_below(end, peaks, scale, candidates) for end in ends)), None)


def _below(
    last: float, peaks: Peaks, scale: Calibration, candidates: list[Candidate]
) -> Confirmation | None:
    """The confirmation by the peaks below the one at `last` keV, which may be scatter."""
    energies, sigma = scale.energy(peaks.channels), peaks.sigma * scale.gain
    near = max(_NEAR_KEV, _NEAR_SIGMAS * sigma)
    backscatter = 1 / (1 / last + 2 / shapes.ELECTRON_KEV)
    is_line = (energies > _LOWEST_KEV) & (energies < backscatter - 2 * sigma)
    if not is_line.any():
        return None
    is_strong = is_line & (peaks.heights >= _STRONG * peaks.heights[is_line].max())

    main_of: dict[int, Candidate] = {}
    explained = np.zeros(len(energies), bool)
    likely = [candidate for candidate in candidates if candidate.cost <= OCCASIONAL]
    for candidate in sorted(likely, key=lambda candidate: candidate.cost):
        main, *others = (energy for energy, _ in visible_peaks(candidate.emission))
        peak = int(np.abs(energies - main).argmin())
        if abs(energies[peak] - main) < near:
            if not explained[peak]:
                main_of[peak] = candidate
            # A weaker line is often blended with a neighbour's.
            explained |= (np.abs(energies[:, None] - others) < 2 * near).any(axis=1)
            explained[peak] = True
    groups = [candidate for peak, candidate in main_of.items() if is_strong[peak]]
    common = sum(candidate.cost <= COMMON for candidate in groups)
    if not explained[is_strong].all() or len(groups) < _FEWEST_GROUPS or common < _FEWEST_COMMON:
        return None
    is_scatter = (energies == last) & ~explained & (peaks.heights >= _STRONG * peaks.heights.max())
    return Confirmation(tuple(group.name for group in groups), last if is_scatter.any() else None)
