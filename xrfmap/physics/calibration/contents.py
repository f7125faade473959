"""With the energy scale known: which lines a spectrum holds, and the shapes of its peaks."""

from dataclasses import dataclass, replace

import numpy as np

from xrfmap.physics.calibration import candidates, refine
from xrfmap.physics.calibration.candidates import Candidate
from xrfmap.physics.calibration.refine import Column, Values
from xrfmap.physics.calibration.scale import SCATTER_ANGLES, nuisances
from xrfmap.physics.calibration.selection import Selection
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import emissions, of_entry
from xrfmap.physics.excitation import Beam
from xrfmap.physics.groups import Group, parts
from xrfmap.physics.model import Adjustment, Model, Sensor

# Relative misfits that pass: before and after the shapes are known, and in refining them.
_ROUGH, _KNOWN, REFINING = 0.04, 0.012, 0.004
_PLAY = 0.06
_STRICTNESS = 2.0
_MOST_ROUNDS = 2
# An element that is gathered in a few pixels piles up more than its total suggests.
_UNEVEN = 20.0
_PILING_GROUPS = 4
_PILING_COUNTS = 0.03  # of the strongest group's, for a group to take part in pile-up
_ADJUSTED_GROUPS, _ADJUSTED_COUNTS = 8, 2000
_ADJUSTABLE = {"K": ("Kb",), "L": ("L1", "L2", "Lb2", "Ll"), "L3": ("Lb2", "Ll")}
_FIRST_WITH_KB_APART = 18  # argon
_SIGNIFICANT = 3.0  # standard errors
_ESCAPE_EVIDENCE = 10.0  # chi-squared
_FIRST_TRY = {"shape.tail": 0.01, "shape.step": 1e-4}


@dataclass(frozen=True)
class Contents:
    """`model` has the escape peaks that were found; `counts` are by group, listed or not."""

    model: Model
    values: Values
    columns: list[Column]
    counts: dict[str, float]


def find_contents(target: Target, model: Model, beam: Beam | None, values: Values) -> Contents:
    """Alternate between choosing lines and refining shapes, as each depends on the other."""
    highest = float(refine.calibration_of(values).energy(np.array(target.hi)))
    scatter = emissions(model.changed(lines=(), pileup=()), beam)
    rough = replace(target, tolerance=_ROUGH, play=2 * _PLAY)
    fixed = nuisances(rough, values, scatter)
    undecided = "escape" not in model.model_fields_set
    model = model.changed(escape=True) if undecided else model
    found = Selection(rough, values, fixed, candidates.elements(model, beam, highest), _STRICTNESS)
    counts = found.counts()
    if undecided:
        model = _with_likeliest_escape(target, model, beam, values, counts, fixed)
    possible = candidates.elements(model, beam, highest)
    scatter = emissions(model.changed(lines=(), pileup=()), beam)

    values = values | {key: first for key, first in _FIRST_TRY.items() if not values[key]}
    values = _with_likeliest_angle(target, _columns(counts, model, beam), values)
    for _ in range(_MOST_ROUNDS):
        columns = _columns(counts, model, beam)
        values = _refined(target, columns, values, model, fixed[:, -1:], trials=10).values
        adjusted = {column.whole.name: column.at(values) for column in columns}
        offered = [replace(c, emission=adjusted.get(c.name, c.emission)) for c in possible]
        offered += candidates.pileups(_strongest(counts), model, beam)
        scattered = refine.render([adjusted[e.name] for e in scatter], values, target.channels)
        before, counts = counts, _selected(target, values, scattered, offered)
        if counts.keys() == before.keys():
            break
    return _finished(target, model, beam, values, counts)


def _selected(
    target: Target, values: Values, fixed: np.ndarray, offered: list[Candidate]
) -> dict[str, float]:
    """The counts of the groups that are called for, without sum peaks too strong to be such."""
    known = replace(target, tolerance=_KNOWN, play=_PLAY)
    rate = _highest_pileup_rate(target, values)
    while True:
        counts = Selection(known, values, fixed, offered, _STRICTNESS).counts()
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


def _with_likeliest_angle(target: Target, columns: list[Column], values: Values) -> Values:
    """The optimiser cannot find a Compton peak that does not overlap its first guess."""
    if not any(column.whole.compton for column in columns):
        return values
    trials = [values, *(values | {"compton.angle": float(angle)} for angle in SCATTER_ANGLES)]
    return min(trials, key=lambda trial: refine.misfit(target, columns, trial))


def _strongest(counts: dict[str, float]) -> list[str]:
    single = {name: count for name, count in counts.items() if len(parts(name)) == 1}
    names = sorted(single, key=lambda name: -single[name])[:_PILING_GROUPS]
    return [name for name in names if single[name] > _PILING_COUNTS * single[names[0]]]


def _with_likeliest_escape(
    target: Target,
    model: Model,
    beam: Beam | None,
    values: Values,
    counts: dict[str, float],
    fixed: np.ndarray,
) -> Model:
    """Every real detector has escape peaks, so they stay unless the spectrum speaks against."""
    others = [model.changed(escape=False)]
    if model.sensor == Sensor():
        others.append(model.changed(sensor={"material": "Ge"}))

    def misfit(trial: Model) -> float:
        peaks = [c for name in counts for c in Candidate(of_entry(name, trial, beam), 0).variants()]
        peaks += emissions(trial.changed(lines=(), pileup=()), beam)
        return refine.misfit(
            replace(target, tolerance=_KNOWN), [*map(Column, peaks)], values, fixed[:, -1:]
        )

    return min([model, *others], key=lambda m: misfit(m) + (m is not model) * _ESCAPE_EVIDENCE)


def _columns(counts: dict[str, float], model: Model, beam: Beam | None) -> list[Column]:
    """The columns of the groups and the scatter. Strong groups' line ratios can be refined."""
    strong = sorted(counts, key=lambda name: -counts[name])[:_ADJUSTED_GROUPS]
    columns = []
    for name in counts:
        group, *piled = parts(name)
        adjustable = {}
        if (
            name in strong
            and counts[name] > _ADJUSTED_COUNTS
            and not piled
            and group.z >= _FIRST_WITH_KB_APART
        ):
            for family in _ADJUSTABLE.get(group.family, ()):
                part = Group(group.symbol, family)
                if (lines := of_entry(str(part), model, beam)).weights.any():
                    adjustable[f"adjust.{part}"] = lines
        columns.append(Column(of_entry(name, model, beam), adjustable))
    return columns + [Column(e) for e in emissions(model.changed(lines=(), pileup=()), beam)]


def _free(columns: list[Column], model: Model) -> list[str]:
    free = [*refine.SCALE, *refine.WIDTH, "shape.tail", "shape.tail_slope", "shape.step"]
    if model.shape.long_tail:
        free += ["shape.long_tail", "shape.long_tail_slope"]
    if any(column.whole.compton for column in columns):
        free += [*refine.COMPTON, "compton.high_tail", "scatter_shift"]
    return free + [key for column in columns for key in column.adjustable or {}]


def _refined(
    target: Target,
    columns: list[Column],
    values: Values,
    model: Model,
    extra: np.ndarray | None,
    trials: int,
) -> refine.Refined:
    free = _free(columns, model)
    values = dict.fromkeys(free, 1.0) | values
    return refine.refine(target, columns, values, free, extra=extra, trials=trials)


def _finished(
    target: Target, model: Model, beam: Beam | None, values: Values, counts: dict[str, float]
) -> Contents:
    """Refine everything, and then again without what the spectrum does not call for."""
    columns = _columns(counts, model, beam)
    full = _refined(target, columns, values, model, None, trials=20)
    neutral = {key: 1.0 for key in full.errors if key.startswith("adjust.")}
    optional = ("shape.tail", "shape.step", "compton.high_tail", "scatter_shift")
    neutral |= {key: 0.0 for key in optional if key in full.errors}
    idle = {
        k: v for k, v in neutral.items() if abs(full.values[k] - v) < _SIGNIFICANT * full.errors[k]
    }
    if "shape.tail" in idle and not _tail_matters(target, columns, full):
        idle["shape.tail_slope"] = model.shape.tail_slope
    else:
        idle.pop("shape.tail", None)
    free = [key for key in full.errors if key not in idle]
    values = refine.refine(target, columns, full.values | idle, free).values

    adjust = dict(model.adjust)
    for key in (key for key in free if key.startswith("adjust.")):
        before = adjust.get(name := key.removeprefix("adjust."), Adjustment())
        adjust[name] = before.model_copy(update={"ratio": round(before.ratio * values[key], 3)})
    return Contents(model.changed(adjust=adjust), values, columns, counts)


def _tail_matters(target: Target, columns: list[Column], full: refine.Refined) -> bool:
    # A tail's area trades against its slope, so its standard error says too little.
    without = full.values | {"shape.tail": 0.0}
    best = refine.refine(
        target, columns, without, (*refine.SCALE, *refine.WIDTH, "shape.step"), trials=5
    )
    return best.misfit - full.misfit > _SIGNIFICANT**2 * 2 * max(
        full.misfit / len(target.counts), 1
    )
