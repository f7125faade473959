"""The covariance of a measured spectrum about its fit, when no element is missing from the fit.

The differences have shapes: a peak a little off its place, too wide or with more of a tail, a line
off its tabulated strength. As a covariance they hide only what looks like them, and so a weak peak
on the flank of a strong one still counts if it has a shape of its own.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from xrfmap.physics import atoms, shapes
from xrfmap.physics.calibration import refine
from xrfmap.physics.calibration.nuisance import all_pileup, escape_peaks
from xrfmap.physics.calibration.refine import Values
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import Emission
from xrfmap.physics.groups import Group, parts
from xrfmap.physics.model import Compton, Model, Resolution

# Standard deviations, relative to the counts. Distances are in standard deviations of a peak.
_PLACE, _WIDTH, _SKEW = 0.03, 0.02, 0.005
# By slope. Lost charge makes those below a peak; its wings and pile-up with noise, those above.
_TAILS = {-20.0: 0.005, -5.0: 0.01, -1.5: 0.02, 1.5: 0.015, 4.0: 0.005}
_STRONG_LINE, _WEAK_LINE = {"K": 0.02, "L": 0.07, "M": 0.3}, {"K": 0.1, "L": 0.4, "M": 0.5}
_WEAK_SHARE = 0.05  # of its group's counts
# Satellites, which no table has, by their keV from the line and their share of it: radiative Auger
# lines below Kb, those of twice ionised atoms above L and M lines, and the multiplets of Lg.
_BELOW_KB, _KB_SHARE = -0.11, 0.05
_ABOVE_L, _L_SHARE, _LG_SHARE = 0.1, 0.02, 0.15
# A tube's weak and strong lines, and the part of its L lines that is scattered inelastically.
_ANODE_LINES, _BELOW_ANODE_LINE = (1.0, 0.4), (-0.075, 0.05)
_COMPTON, _COMPTON_FOOT, _ESCAPE, _PILEUP, _THRESHOLD = 0.04, 0.1, 0.1, 0.3, 0.5
_UNEVEN = 0.003  # of the continuum
# The factors that a stretch of the spectrum may call for.
_STRETCH, _MORE_UNEVEN, _MORE_DISTORTED = 25.0, np.array([1, 3.5, 12, 40]), np.array([1, 2])


def covariance(
    target: Target, values: Values, model: Model, emissions: Sequence[Emission], rough: bool
) -> np.ndarray:
    """The (bin, bin) covariance of the counts about a fit of `emissions`, with their noise.

    The errors have their usual sizes. If `rough`, they grow to match what the fit leaves over.
    """
    piled = all_pileup(target, values)
    matrix = np.hstack([refine.render(emissions, values, target.channels), piled, target.continuum])
    peaks_only = matrix[:, : len(emissions) + 1]
    areas = target.solve(peaks_only)[0]
    fitted = [emission.scaled(area) for emission, area in zip(emissions, areas, strict=False)]
    *curves, pileup = (peaks_only * areas[: len(emissions) + 1]).T
    continuum = target.continuum @ areas[len(emissions) + 1 :]

    energy = refine.calibration_of(values).energy(target.channels)
    resolution = Resolution.model_construct(None, **refine.section(values, "resolution"))
    place = np.cumsum(np.gradient(energy) / np.maximum(shapes.sigma(resolution, energy), 1e-3))
    bins_per_sigma = target.sigma / target.step
    apart = place - place[:, None]
    alike = {reach: _gaussian(apart / reach) for reach in (2, 3, 8)}

    def varying(size: np.ndarray, reach: int) -> np.ndarray:
        """The covariance of errors of `size` that are correlated within `reach`."""
        return np.outer(size, size) * alike[reach]

    compton = np.array([emission.compton for emission in emissions], float)
    peaks, scattered = np.array([1 - compton, compton]) @ np.reshape(curves, (-1, len(energy)))
    distortions = _distortions(peaks, place, bins_per_sigma)
    single = np.hstack([_lines(fitted, values, model, energy), _threshold(target.level, place)])
    dispersion = _dispersion(target.counts - matrix @ areas, target.level)
    known = (
        np.diag(dispersion * np.maximum(target.level, 1))
        + single @ single.T
        + varying(_COMPTON * scattered, 2)
        + varying(_COMPTON_FOOT * _tail(scattered, -8 * bins_per_sigma), 8)
        + varying(_PILEUP * pileup, 3)
        + varying(_ESCAPE * bool(model.escape) * escape_peaks(target, values, model.sensor), 3)
    )
    distorted, uneven = distortions @ distortions.T * alike[8], varying(_UNEVEN * continuum, 2)
    usual = known + distorted + uneven
    if not rough:
        return usual
    residual = target.counts - matrix @ replace(target, covariance=usual).solve(peaks_only)[0]
    near = _gaussian(apart / _STRETCH)
    # Diffraction and absorption edges leave some stretches of a continuum far rougher than others.
    uneven = _as_called_for(uneven, _MORE_UNEVEN, known + distorted, residual, near)
    distorted = _as_called_for(distorted, _MORE_DISTORTED, known + uneven, residual, near)
    return known + uneven + distorted


def _as_called_for(
    part: np.ndarray, factors: np.ndarray, rest: np.ndarray, residual: np.ndarray, near: np.ndarray
) -> np.ndarray:
    """Scale a part of the covariance by the likely one of `factors`, `near` each bin."""
    unlikeliness = [_unlikeliness(residual, rest + factor**2 * part) for factor in factors] @ near
    odds = np.exp(-0.5 * (unlikeliness - unlikeliness.min(axis=0)))
    likely = np.exp(np.log(factors) @ odds / odds.sum(axis=0))
    return part * np.outer(likely, likely)


def _gaussian(distance: np.ndarray) -> np.ndarray:
    # Numbers that underflow are slow to compute with.
    return np.exp(-0.5 * np.minimum(distance**2, 100))


def _distortions(peaks: np.ndarray, place: np.ndarray, bins_per_sigma: float) -> np.ndarray:
    """The ways in which peaks may differ from the model's shape, as (bin, kind)."""
    slope = np.gradient(peaks, place)
    curvature = np.gradient(slope, place)
    found = [_PLACE * slope, _WIDTH * curvature, _SKEW * np.gradient(curvature, place)]
    for length, share in _TAILS.items():
        found.append(share * _tail(peaks, length * bins_per_sigma))
    return np.column_stack(found)


def _tail(counts: np.ndarray, bins: float) -> np.ndarray:
    """The counts spread exponentially over about so many bins upwards, or downwards if negative."""
    kernel, way = np.exp(-np.arange(8 * abs(bins)) / abs(bins)), int(np.sign(bins))
    return np.convolve(counts[::way], kernel / kernel.sum())[: len(counts)][::way]


def _lines(
    emissions: Sequence[Emission], values: Values, model: Model, energy: np.ndarray
) -> np.ndarray:
    """The error of each line, as (bin, line): tables and a tube's spectrum are imperfect."""
    resolution = Resolution.model_construct(None, **refine.section(values, "resolution"))
    compton = Compton.model_construct(None, **refine.section(values, "compton"))
    found = [np.zeros((len(energy), 0))]
    for emission in emissions:
        if emission.name in model.peaks or "+" in emission.name:
            continue
        at = shapes.centres(emission, compton)
        width = np.maximum(shapes.sigma(resolution, at), 1e-3)
        width *= compton.broadening if emission.compton else 1
        own = _gaussian((energy[:, None] - at) / width) / width
        whole = own @ emission.weights / max(emission.weights.sum(), 1e-300)
        for shift, doubt in _doubts(emission, model):
            moved = _gaussian((energy[:, None] - at - shift) / width) / width if shift else own
            # A line gains at its group's expense, or the errors could stand in for the whole group.
            found.append((moved - whole[:, None]) * doubt * emission.weights)
    return np.hstack(found) * np.gradient(energy)[:, None] / np.sqrt(2 * np.pi)


def _doubts(emission: Emission, model: Model) -> list[tuple[float, np.ndarray | float]]:
    """Pairs of a distance in keV from each line, and the uncertain share of its counts there."""
    weak = emission.weights < _WEAK_SHARE * emission.weights.sum()
    if emission.name.startswith(("elastic", "compton")):
        if not (model.tube and weak.size):
            return []
        # Those far below are escape peaks, which follow the counts and not the tube.
        own = emission.energies > 0.8 * emission.main_energy
        return [(0.0, own * np.where(weak, *_ANODE_LINES)), _BELOW_ANODE_LINE]
    group = parts(emission.name)[0]
    shell = group.shell
    strengths = (0.0, np.where(weak, _WEAK_LINE[shell], _STRONG_LINE[shell]))
    relative = emission.energies / atoms.main_energy(Group(group.symbol, shell))
    if shell == "K":
        return [strengths, (_BELOW_KB, _KB_SHARE * (relative > 1.04))]
    return [strengths, (_ABOVE_L, np.where(relative > 1.22, _LG_SHARE, _L_SHARE))]


def _threshold(level: np.ndarray, place: np.ndarray) -> np.ndarray:
    """The errors at the low end, as (bin, kind): the noise peak's foot, or counts cut off."""
    falling = np.exp(-np.minimum((place - place[0])[:, None] / np.array([1.5, 4.0]), 50))
    return _THRESHOLD * level[0] * falling


def _dispersion(residual: np.ndarray, level: np.ndarray) -> float:
    """The variance over the counts, which is above 1 in a spectrum that was scaled up."""
    # The median of a squared standard normal variable is 0.455.
    steps = np.diff(residual, 2) ** 2 / (6 * np.maximum(level[1:-1], 1))
    return max(float(np.median(steps)) / 0.455, 1.0)


def _unlikeliness(residual: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """-2 log likelihood of each bin, given those before it, but for a constant."""
    lower = np.linalg.cholesky(covariance)
    return solve_triangular(lower, residual, lower=True) ** 2 + 2 * np.log(np.diag(lower))
