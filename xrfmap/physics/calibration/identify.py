"""With the energy scale known: telling elements from escape peaks, sum peaks and each other."""

from dataclasses import replace

import numpy as np

from xrfmap.physics.calibration import candidates
from xrfmap.physics.calibration.candidates import Candidate
from xrfmap.physics.calibration.nuisance import all_pileup, escape_peaks, nuisances
from xrfmap.physics.calibration.refine import Values, calibration_of
from xrfmap.physics.calibration.selection import Selection
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import besides_elements
from xrfmap.physics.excitation import Beam
from xrfmap.physics.groups import parts
from xrfmap.physics.model import Model

# What may be off without calling for another element, once the peaks' shapes are refined: the
# counts, a peak's place (in standard deviations), and the strength of escape peaks.
_TOLERANCE, _PLAY, _ESCAPE_DOUBT = 0.012, 0.06, 0.1
_UNREFINED = 2.5  # times as much before that
_STRICTNESS = 2.0
_ESCAPE_EVIDENCE = 10.0  # chi-squared
_GERMANIUM_EDGE = 11.1
_PILING_GROUPS = 5
_PILING_COUNTS = 0.02  # of the strongest group's, for a group to take part in pile-up
# An element that is gathered in a few pixels piles up more than its total suggests.
_UNEVEN = 20.0


def offer(target: Target, model: Model, beam: Beam | None, values: Values) -> list[Candidate]:
    highest = calibration_of(values).energy(np.array(target.hi))
    return candidates.elements(model, beam, float(highest))


def first_selection(
    target: Target, model: Model, beam: Beam | None, values: Values, doubting: bool = True
) -> Selection:
    """The groups that show even though the shapes of peaks and scatter are not yet known."""
    doubt = (
        _ESCAPE_DOUBT * escape_peaks(target, values, model.sensor) * doubting * bool(model.escape)
    )
    rough = replace(
        target,
        tolerance=_UNREFINED * _TOLERANCE,
        play=_UNREFINED * _PLAY,
        doubt=doubt + target.doubt,
    )
    fixed = nuisances(rough, values, besides_elements(model, beam))
    return Selection(rough, values, fixed, offer(target, model, beam, values), _STRICTNESS)


def with_likeliest_escape(target: Target, model: Model, beam: Beam | None, values: Values) -> Model:
    """Every real detector has escape peaks, so they stay unless the spectrum speaks against."""
    trials = [model.changed(escape=True), model.changed(escape=False)]
    highest = beam.highest if beam else np.inf
    if "sensor" not in model.model_fields_set and highest > _GERMANIUM_EDGE:
        trials.append(model.changed(escape=True, sensor={"material": "Ge"}))
    scores = [first_selection(target, one, beam, values, doubting=False).score for one in trials]
    scores[0] -= max(_ESCAPE_EVIDENCE, 0.01 * scores[0])
    return trials[int(np.argmin(scores))]


def identify(
    target: Target,
    model: Model,
    beam: Beam | None,
    values: Values,
    scattered: np.ndarray,
    offered: list[Candidate],
    so_far: dict[str, float],
) -> dict[str, float]:
    """The counts of the groups and sums that are called for, beside the `scattered` columns."""
    doubt = _ESCAPE_DOUBT * escape_peaks(target, values, model.sensor) * bool(model.escape)
    target = replace(target, tolerance=_TOLERANCE, play=_PLAY, doubt=doubt + target.doubt)
    # A column for all pile-up keeps weak sums from passing for elements. The model has no such
    # column, so the sums that get one of their own are then chosen without it.
    fixed = np.hstack([scattered, all_pileup(target, values)])
    counts = _selected(target, values, fixed, offered + _sums(so_far, model, beam))
    kept = [replace(c, cost=candidates.LISTED) for c in offered if c.name in counts]
    return _selected(target, values, scattered, kept + _sums(counts, model, beam))


def _sums(counts: dict[str, float], model: Model, beam: Beam | None) -> list[Candidate]:
    single = {name: count for name, count in counts.items() if len(parts(name)) == 1}
    names = sorted(single, key=lambda name: -single[name])[:_PILING_GROUPS]
    strong = [name for name in names if single[name] > _PILING_COUNTS * single[names[0]]]
    return candidates.pileups(strong, model, beam)


def _selected(
    target: Target, values: Values, fixed: np.ndarray, offered: list[Candidate]
) -> dict[str, float]:
    """The counts of the groups that are called for, without sum peaks too strong to be such."""
    rate = _highest_pileup_rate(target, values)
    while True:
        counts = Selection(target, values, fixed, offered, _STRICTNESS).counts()
        impossible = set()
        for name in (c.name for c in offered if c.cost and c.name in counts and "+" in c.name):
            first, second = (counts.get(str(part), 0.0) for part in parts(name))
            if counts[name] > min(0.2 * first, 0.2 * second, _UNEVEN * rate * first * second):
                impossible.add(name)
        if not impossible:
            return counts
        offered = [candidate for candidate in offered if candidate.name not in impossible]


def _highest_pileup_rate(target: Target, values: Values) -> float:
    """Sum counts per squared count: no more than there are at twice the tallest peak's energy."""
    tallest = target.lo + int(target.counts.argmax())
    doubled = round(2 * tallest + values["calibration.offset"] / values["calibration.gain"])
    reach = int(2.5 * target.sigma) + 1
    if doubled + reach >= len(target.spectrum):
        return 1.0
    single, double = (
        target.spectrum[max(at - reach, 0) : at + reach + 1].sum() for at in (tallest, doubled)
    )
    return float((double + 3) / max(single, 1) ** 2)
