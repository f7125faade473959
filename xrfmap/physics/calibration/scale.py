"""Find the energy scale of a spectrum whose gain and elements are both unknown.

Moseley's law makes the peaks fall on the lines of neighbouring elements almost as well as on the
right ones. So the best few guesses are fitted in full, where the weaker lines, the scatter peaks
and the elements' likelihood decide.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from xrfmap.fields import Calibration
from xrfmap.physics import shapes
from xrfmap.physics.calibration import candidates as costs
from xrfmap.physics.calibration.candidates import Candidate
from xrfmap.physics.calibration.guesses import guesses, log_prior
from xrfmap.physics.calibration.nuisance import escape_peaks, nuisances
from xrfmap.physics.calibration.peaks import Peaks, last_peaks
from xrfmap.physics.calibration.refine import SCALE, Column, Values, refine, values_of
from xrfmap.physics.calibration.selection import Selection
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import Emission, besides_elements
from xrfmap.physics.excitation import Beam
from xrfmap.physics.model import Model, PeakShape, Resolution, Sensor

_FINALISTS, _HOPELESS = 5, 2.5  # times the best score
_TOLERANCE = 0.06
# In chi-squared: the credit of a calibration that was given, and of a listed line that shows.
_TRUST, _CONFIRMED = 25.0, 8.0
_TRUSTED_SHARE = 0.15
_NONE_SHOWS = 3.0  # times the score
_FEW_PEAKS, _WIDTHS = 7, (1.0, 0.65, 1.4)
_CLOSE_CALL = 10.0


@dataclass(frozen=True)
class Scale:
    """A fitted energy scale and its score, with any `rival` that is nearly as good."""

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
    """Find the likeliest calibration and resolution. Those `given` are tried too, and preferred."""
    target = _target(counts, peaks, given)
    if beam is None:
        target = _with_scatter_doubt(target, peaks)
    simple = [replace(c, emission=c.emission.pruned(2e-3)) for c in candidates]
    scatter = besides_elements(model, beam)
    # A few peaks may all be blends, whose widths mislead; they are also quick to fit.
    widths = _WIDTHS if len(peaks.channels) <= _FEW_PEAKS else _WIDTHS[:1]
    starts = [_start(model, guess, peaks) for guess in given]
    for factor in widths:
        supposed = replace(peaks, sigma=factor * peaks.sigma)
        found = guesses(counts, supposed, simple, scatter, beam)
        starts += [_start(model, guess, supposed) for guess in found + given * (factor != 1)]
    rough = [Selection(target, v, _fixed(target, v, scatter), simple, rough=True) for v in starts]
    scores = [_judged(target, selection) for selection in rough]
    ranked = sorted(range(len(starts)), key=scores.__getitem__)
    close = [i for i in ranked[:_FINALISTS] if scores[i] < _HOPELESS * scores[ranked[0]]]
    fitted = []
    for index in {*close, *range(len(given)), ranked[0]}:
        values, score = _fitted(target, starts[index], rough[index], simple, scatter)
        if any(_alike(values, start, target, 2) for start in starts[: len(given)]):
            score -= max(_TRUST, _TRUSTED_SHARE * score)
        prior = log_prior(values["calibration.offset"], values["calibration.gain"], peaks)
        fitted.append(Scale(values, score - 2 * float(prior)))
    best, *others = sorted(fitted, key=lambda scale: scale.score)
    rival = next((one for one in others if not _alike(one.values, best.values, target, 1)), None)
    if rival is not None and rival.score < best.score + _CLOSE_CALL:
        return replace(best, rival=rival.values)
    return best


def confirmed_scale(peaks: Peaks, model: Model, given: Calibration) -> Scale:
    """The scale that was given, with the resolution that its peaks suggest."""
    return Scale(_start(model, given, peaks), 0.0)


def _alike(first: Values, second: Values, target: Target, sigmas: float) -> bool:
    offset, gain = (first[key] - second[key] for key in SCALE)
    apart = np.abs(offset + gain * np.array([target.lo, target.hi])).max()
    return bool(apart < sigmas * target.sigma * first["calibration.gain"])


def _target(counts: np.ndarray, peaks: Peaks, given: list[Calibration]) -> Target:
    """The channels around the peaks, and their weights: the same for every guess."""
    smooth = ndimage.gaussian_filter1d(counts, peaks.sigma)
    before, after = (
        np.interp(peaks.channels + side * peaks.sigma, np.arange(len(counts)), smooth)
        for side in (-6, 6)
    )
    # A threshold that cuts off the falling noise leaves what looks like a peak.
    is_low = given[0].energy(peaks.channels) < 1 if given else False
    is_cut = (before < 0.02 * after) & (is_low | (peaks.heights < 0.05 * peaks.heights.max()))
    real = peaks.channels[(peaks.channels > 12 * peaks.sigma) & ~is_cut]
    real = real if len(real) else peaks.channels
    lo = max(int(real.min() - 3 * peaks.sigma), 0)
    hi = min(int(real.max() + 8 * peaks.sigma) + 2, len(counts) - 1)
    target = Target(counts, lo, hi, peaks.sigma, _TOLERANCE)
    # The continuum has edges and shelves that tell nothing of the scale.
    background = target.binned(ndimage.grey_opening(smooth, size=int(12 * peaks.sigma)))
    # Nor do the peaks' tails, which are not in the fit yet.
    tails = 0.02 * target.smoothed(3)
    return replace(target, doubt=0.15 * background + tails + 2e-4 * target.smoothed(1).max())


def _with_scatter_doubt(target: Target, peaks: Peaks) -> Target:
    """Discount the last peaks: they may be scatter, which has no column without a beam energy."""
    tallest = peaks.channels[peaks.heights.argmax()]
    for last in last_peaks(target.spectrum, peaks)[:1]:
        first = last - 14 * peaks.sigma
        if first > tallest + 3 * peaks.sigma:
            return replace(target, doubt=target.doubt + target.level * (target.channels > first))
    return target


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
        free, fixed = (*SCALE, "resolution.noise"), _fixed(target, values, scatter)
        values = refine(target, columns, values, free, extra=fixed, trials=5).values
    second = Selection(target, values, _fixed(target, values, scatter), candidates)
    if not second.chosen:  # a lone peak passed for scatter, or for the zero peak
        return values, second.score + 2 * costs.RARE
    return values, _judged(target, second) - _CONFIRMED * min(sum(_listed_show(target, second)), 4)


def _listed_show(target: Target, selection: Selection) -> list[bool]:
    found = selection.counts()
    noise = np.sqrt(target.sigma / target.step) * 10 * np.median(1 / target.weights)
    return [found[c.name] > noise for c in selection.chosen if c.cost == costs.LISTED]


def _judged(target: Target, selection: Selection) -> float:
    """A selection's score, made worse if the user named lines and none of them shows."""
    shown = _listed_show(target, selection)
    return selection.score * (_NONE_SHOWS if shown and not any(shown) else 1)


def _fixed(target: Target, values: Values, scatter: list[Emission]) -> np.ndarray:
    """The nuisance columns, and more escape peaks: they may be stronger, or germanium's."""
    escapes = [escape_peaks(target, values, Sensor(material=m)) for m in ("Si", "Ge")]
    return np.column_stack([nuisances(target, values, scatter), *escapes])
