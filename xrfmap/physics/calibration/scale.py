"""Finding the energy scale of a spectrum whose gain and elements are both unknown.

Moseley's law makes the peaks fall on the lines of neighbouring elements almost as well as on the
right ones. So the best few guesses are fitted in full, where the weaker lines, the scatter peaks
and the elements' likelihood decide.
"""

from dataclasses import dataclass, replace

import numpy as np

from xrfmap.fields import Calibration
from xrfmap.physics import shapes
from xrfmap.physics.calibration import candidates as costs
from xrfmap.physics.calibration.candidates import Candidate
from xrfmap.physics.calibration.guesses import guesses, log_prior
from xrfmap.physics.calibration.peaks import Peaks
from xrfmap.physics.calibration.refine import SCALE, Column, Values, refine, render, values_of
from xrfmap.physics.calibration.selection import Selection
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import Emission, scatter_of
from xrfmap.physics.excitation import Beam
from xrfmap.physics.model import Model, PeakShape, Resolution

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
    scatter = scatter_of(model, beam)
    starts = [
        _start(model, guess, peaks)
        for guess in given + guesses(counts, peaks, simple, scatter, beam)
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
        prior = log_prior(values["calibration.offset"], values["calibration.gain"], peaks)
        fitted.append(Scale(values, score - (_TRUST if trusted else 0) - 2 * float(prior)))
    best, *others = sorted(fitted, key=lambda scale: scale.score)
    rival = next((one for one in others if not _alike(one.values, best.values, target, 1)), None)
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
    return np.hstack([*columns, all_pileup(target, values)])


def all_pileup(target: Target, values: Values) -> np.ndarray:
    """One column for the sums of any two photons, as they would be in a uniform sample."""
    single = np.zeros(target.hi)
    single[target.lo :] = target.counts
    shift = values["calibration.offset"] / values["calibration.gain"]
    doubled = np.convolve(single, single)
    return np.interp(target.channels - shift, np.arange(len(doubled)), doubled)[:, None]
