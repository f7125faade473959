"""Finding the energy scale of a spectrum whose gain and elements are both unknown.

A grid of gains and offsets is scored by how well the peaks fall on known lines. Moseley's law
makes neighbouring elements fit almost as well, so the best few are then fitted in full, where
the second lines, the scatter peaks and the elements' likelihood decide.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from xrfmap.fields import Calibration
from xrfmap.physics import shapes
from xrfmap.physics.calibration import candidates as costs
from xrfmap.physics.calibration.candidates import Candidate
from xrfmap.physics.calibration.peaks import Peaks
from xrfmap.physics.calibration.refine import SCALE, Column, Values, refine, render, values_of
from xrfmap.physics.calibration.selection import Selection
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import Emission, emissions
from xrfmap.physics.excitation import Beam
from xrfmap.physics.model import Compton, Model, PeakShape, Resolution

_SIGMAS_KEV = (0.025, 0.3)  # of the peaks of any energy-dispersive detector
_OFFSETS = np.arange(-1.11, 0.51, 0.015)
_GAIN_STEP = 0.002
_TABLE_STEP = 0.005
_NEAR_ZERO = 0.1  # keV: the offset of most detectors
_FITTED = {True: 7, False: 5}  # guesses whose offset is near zero, and others
_FINALISTS, _HOPELESS = 5, 2.5  # times the best score
_TOLERANCE = 0.06
SCATTER_ANGLES = (70, 90, 105, 120, 140, 165)
# In chi-squared: the credit of a calibration that was given, and of a listed line that shows.
_TRUST, _CONFIRMED = 25.0, 8.0
_CLOSE_CALL = 6.0


@dataclass(frozen=True)
class Scale:
    """A fitted guess, and another that is nearly as good, if there is one."""

    values: Values
    score: float
    rival: Values | None = None


def find_scale(
    counts: np.ndarray,
    peaks: Peaks,
    model: Model,
    beam: Beam | None,
    candidates: list[Candidate],
    given: list[Calibration],
) -> Scale:
    """The likeliest calibration and resolution. Those `given` are tried too, and preferred."""
    target = _target(counts, peaks)
    simple = [replace(c, emission=c.emission.pruned(2e-3)) for c in candidates]
    scatter = emissions(model.changed(lines=(), pileup=()), beam)
    starts = [
        _start(model, guess, peaks) for guess in given + _guesses(peaks, simple, scatter, beam)
    ]
    rough = [
        Selection(target, v, nuisances(target, v, scatter), simple, rough=True) for v in starts
    ]
    ranked = sorted(range(len(starts)), key=lambda index: rough[index].score)
    close = [i for i in ranked[:_FINALISTS] if rough[i].score < _HOPELESS * rough[ranked[0]].score]
    fitted = []
    for index in {*close, *range(len(given)), ranked[0]}:
        values, score = _fitted(target, starts[index], rough[index], simple, scatter)
        trusted = any(_alike(values, _start(model, one, peaks), target, 2) for one in given)
        prior = _log_prior(values["calibration.offset"], values["calibration.gain"], peaks)
        fitted.append(Scale(values, score - (_TRUST if trusted else 0) - 2 * float(prior)))
    best, *others = sorted(fitted, key=lambda scale: scale.score)
    rival = next((one for one in others if not _alike(one.values, best.values, target, 1)), None)
    import os

    if os.environ.get("DBG"):
        print(
            peaks.sigma,
            len(peaks.channels),
            [
                (
                    round(f.values["calibration.gain"] * 1e3, 3),
                    round(f.values["calibration.offset"], 2),
                    round(f.score),
                )
                for f in fitted
            ],
        )
    if rival is not None and rival.score < best.score + _CLOSE_CALL:
        return replace(best, rival=rival.values)
    return best


def _alike(first: Values, second: Values, target: Target, sigmas: float) -> bool:
    offset, gain = (first[key] - second[key] for key in SCALE)
    apart = np.abs(offset + gain * np.array([target.lo, target.hi])).max()
    return bool(apart < sigmas * target.sigma * first["calibration.gain"])


def _target(counts: np.ndarray, peaks: Peaks) -> Target:
    """The channels around the peaks, the same for every guess, and no finer than is needed."""
    real = peaks.channels[peaks.channels > 12 * peaks.sigma]
    real = real if len(real) else peaks.channels
    lo = max(int(real.min() - 3 * peaks.sigma), 0)
    hi = min(int(real.max() + 8 * peaks.sigma) + 2, len(counts) - 1)
    return Target(counts, lo, hi, peaks.sigma, _TOLERANCE)


def _start(model: Model, guess: Calibration, peaks: Peaks) -> Values:
    fano = Resolution().fano
    total = (peaks.sigma * guess.gain) ** 2
    statistical = shapes.PAIR_ENERGY * fano * max(float(guess.energy(np.array(peaks.typical))), 0)
    noise = shapes.FWHM_PER_SIGMA * np.sqrt(max(total - statistical, total / 8))
    resolution = Resolution.model_construct(noise=float(noise), fano=fano)
    plain = model.model_copy(update={"resolution": resolution, "shape": PeakShape()})
    return values_of(plain.model_copy(update={"calibration": vars(guess).items()}))


def _fitted(
    target: Target,
    values: Values,
    rough: Selection,
    candidates: list[Candidate],
    scatter: list[Emission],
) -> tuple[Values, float]:
    if columns := [Column(emission) for emission in rough.emissions()]:
        free, fixed = (*SCALE, "resolution.noise"), nuisances(target, values, scatter)
        values = refine(target, columns, values, free, extra=fixed, trials=5).values
    second = Selection(target, values, nuisances(target, values, scatter), candidates)
    found = second.counts()
    noise = np.sqrt(target.sigma) * 10 * np.median(1 / target.weights)
    confirmed = sum(c.cost == costs.LISTED and found[c.name] > noise for c in second.chosen)
    return values, second.score - _CONFIRMED * min(confirmed, 4)


def nuisances(target: Target, values: Values, scatter: list[Emission]) -> np.ndarray:
    """Columns for all that is no element: scatter at any angle, the zero peak and pile-up."""
    zero = Emission.plain("zero", np.zeros(1), np.ones(1))
    columns = [render([zero, *(e for e in scatter if not e.compton)], values, target.channels)]
    comptons = [emission for emission in scatter if emission.compton]
    shapes_tried = [{"compton.angle": angle, "compton.tail": 0.0} for angle in SCATTER_ANGLES]
    shapes_tried += [{"compton.tail": 9.0, "compton.tail_slope": slope} for slope in (4.0, 12.0)]
    columns += [render(comptons, values | shape, target.channels) for shape in shapes_tried]
    single = np.zeros(target.hi)
    single[target.lo :] = target.counts
    shift = values["calibration.offset"] / values["calibration.gain"]
    doubled = np.convolve(single, single)
    columns.append(np.interp(target.channels - shift, np.arange(len(doubled)), doubled)[:, None])
    return np.hstack(columns)


def _log_prior(offset: np.ndarray | float, gain: np.ndarray | float, peaks: Peaks) -> np.ndarray:
    """Most detectors have an offset near zero and peaks about 150 eV wide."""
    energy = np.maximum(offset + gain * peaks.typical, 0)
    usual = shapes.sigma(Resolution(noise=0.1), energy)
    wider = np.log(peaks.sigma * gain / usual)
    width_term = -0.5 * (wider / np.where(wider > 0, 0.4, 0.2)) ** 2
    return np.log(np.exp(-0.5 * (offset / 0.04) ** 2) + 0.01) + width_term


def _guesses(
    peaks: Peaks, candidates: list[Candidate], scatter: list[Emission], beam: Beam | None
) -> list[Calibration]:
    """The gains and offsets at which the most peaks fall on likely lines."""
    gains = np.exp(np.arange(*np.log(np.array(_SIGMAS_KEV) / peaks.sigma), _GAIN_STEP))[:, None]
    table = _line_odds(candidates, scatter)
    top = beam.highest + 0.3 if beam else np.inf
    scores = _log_prior(_OFFSETS, gains, peaks)
    for channel, height, significance in zip(
        peaks.channels, peaks.heights, peaks.significance, strict=True
    ):
        energy = _OFFSETS + gains * channel
        odds = table[np.clip(np.round(energy / _TABLE_STEP), 0, len(table) - 1).astype(int)]
        # Only pile-up, which is weak, lies above the beam; noise lies near zero.
        odds = np.where(energy > top, -5.0 if height > 0.03 * peaks.heights.max() else -0.3, odds)
        scores = scores + min(np.log10(significance) / 1.5, 1.3) * np.where(
            energy < 0.9, -0.5, odds
        )
    rows, columns = np.nonzero(scores == ndimage.maximum_filter(scores, size=(9, 7)))
    order = np.argsort(-scores[rows, columns])
    found = [Calibration(float(_OFFSETS[columns[i]]), float(gains[rows[i], 0])) for i in order]
    return [
        guess
        for near_zero, count in _FITTED.items()
        for guess in [g for g in found if (abs(g.offset) < _NEAR_ZERO) == near_zero][:count]
    ]


def _line_odds(candidates: list[Candidate], scatter: list[Emission]) -> np.ndarray:
    """By energy: the log of how much likelier a peak is there than at any other."""
    lines = []
    for candidate in candidates:
        emission = candidate.emission
        prior = np.exp(-max(candidate.cost - costs.COMMON, -8) / 10) * (
            0.3 if candidate.needs else 1
        )
        share = emission.weights / emission.weights.sum()
        lines += [
            (e, prior * np.sqrt(s), 0.0)
            for e, s in zip(emission.energies, share, strict=True)
            if s > 0.03
        ]
    for emission in scatter:
        energy = emission.main_energy
        shifted = shapes.centres(emission, Compton(angle=100))[emission.weights.argmax()]
        lines.append((shifted, 4.0, 0.02 + 0.4 * (energy - shifted)))
    at, prior, spread = np.array(lines).T[..., None]
    grid = np.arange(0, at.max() + 1, _TABLE_STEP)
    width = np.hypot(0.014 + 0.0015 * at, spread)
    density = (prior / width * np.exp(-0.5 * ((grid - at) / width) ** 2)).sum(axis=0)
    return np.log(0.2 + 0.8 * density / density.mean())
