"""Find a spectrum's line groups and peak shapes, once its energy scale is known."""

import math
from dataclasses import dataclass, replace

from xrfmap.fields import Calibration
from xrfmap.physics.calibration import refine
from xrfmap.physics.calibration.identify import (
    first_selection,
    identify,
    offer,
    with_likeliest_escape,
)
from xrfmap.physics.calibration.nuisance import SCATTER_ANGLES, all_pileup, weak_line_doubt
from xrfmap.physics.calibration.refine import Column, Values
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import besides_elements, of_entry
from xrfmap.physics.excitation import Beam
from xrfmap.physics.groups import Group, parts
from xrfmap.physics.model import Adjustment, Model

REFINING = 0.004  # the relative misfit that passes
_ADJUSTED_GROUPS, _ADJUSTED_COUNTS = 8, 1000
_ADJUSTABLE = {"K": ("Kb",), "L": ("L1", "L2", "Lb2", "Ll"), "L3": ("Lb2", "Ll"), "M": ("Mb",)}
_SIGNIFICANT = 3.0  # standard errors
_OFF_BEAM = 0.05  # keV
_FIRST_TRY = {"shape.tail": 0.01, "shape.step": 1e-4}


@dataclass(frozen=True)
class Contents:
    """The line groups and shapes that were found.

    `model` has the escape peaks that were found. `counts` are by group, listed or not.
    """

    model: Model
    values: Values
    columns: list[Column]
    counts: dict[str, float]


def find_contents(target: Target, model: Model, beam: Beam | None, values: Values) -> Contents:
    """Alternate between choosing lines and refining shapes, as each depends on the other."""
    # A ratio from an earlier calibration may have stood in for a line that is now listed.
    measured = {family for families in _ADJUSTABLE.values() for family in families}
    adjust = {
        name: one.model_copy(update={"ratio": 1.0}) if parts(name)[0].family in measured else one
        for name, one in model.adjust.items()
    }
    model = model.changed(
        adjust={name: one for name, one in adjust.items() if one.model_dump(exclude_defaults=True)}
    )
    if undecided := "escape" not in model.model_fields_set:
        model = with_likeliest_escape(target, model, beam, values)
    offered = offer(target, model, beam, values)
    counts = first_selection(target, model, beam, values, offered).counts()

    values = values | {key: first for key, first in _FIRST_TRY.items() if not values[key]}
    values = _with_likeliest_angle(target, _columns(counts, model, beam), values)
    for final in (False, True):
        target = replace(target, doubt=weak_line_doubt(target, values, counts, model, beam))
        columns = _columns(counts, model, beam)
        fit = _refined(target, columns, values, model, trials=12)
        if undecided and model.escape and _lacks_escape(target, model, beam, fit, counts):
            model = model.changed(escape=False)
            columns, offered = _columns(counts, model, beam), offer(target, model, beam, values)
            fit = _refined(target, columns, fit.values, model, trials=12)
        values = fit.values
        fitted = [column.at(values) for column in columns]
        counts = identify(target, model, beam, values, fitted, offered, counts, final)
    return _finished(target, model, beam, values, counts)


def on_scale_if_it_fits(target: Target, contents: Contents, scale: Calibration) -> Contents:
    """The contents on `scale`, unless their refined scale fits clearly better."""
    held = contents.values | dict(zip(refine.SCALE, (scale.offset, scale.gain), strict=True))
    if energy := contents.model.incident_energy:
        # The scatter stays in its channel.
        refined = refine.calibration_of(contents.values)
        channel = (energy - refined.offset) / refined.gain
        held["scatter_shift"] += float(scale.energy(channel) - refined.energy(channel))
    free = [
        key
        for key in _free(contents.columns, contents.model)
        # What was found idle stays so, and the ratios are in the model by now.
        if key not in refine.SCALE and not key.startswith("adjust.") and held[key]
    ]
    extra = all_pileup(target, contents.values)
    best = refine.misfit(target, contents.columns, contents.values, extra)
    fit = refine.refine(target, contents.columns, held, free, extra=extra, trials=12)
    is_worse = fit.misfit - best > _SIGNIFICANT**2 * len(refine.SCALE) * target.per_channel(best)
    # A few weak lines can pull the scale away from the elastic peak, which is a witness too.
    strayed = abs(contents.values["scatter_shift"]) - abs(fit.values["scatter_shift"]) > _OFF_BEAM
    return contents if is_worse and not strayed else replace(contents, values=fit.values)


def _lacks_escape(
    target: Target, model: Model, beam: Beam | None, fit: refine.Refined, counts: dict[str, float]
) -> bool:
    """Whether the fit is better without escape peaks. That shows only once all else fits."""
    columns = _columns(counts, model.changed(escape=False), beam)
    without = refine.misfit(target, columns, fit.values, all_pileup(target, fit.values))
    return without < 0.97 * fit.misfit - _SIGNIFICANT**2


def _with_likeliest_angle(target: Target, columns: list[Column], values: Values) -> Values:
    """Try several scattering angles: the optimiser misses a Compton peak far from its guess."""
    if not any(column.whole.compton for column in columns):
        return values
    trials = [values, *(values | {"compton.angle": float(angle)} for angle in SCATTER_ANGLES)]
    return min(trials, key=lambda trial: refine.misfit(target, columns, trial))


def _columns(counts: dict[str, float], model: Model, beam: Beam | None) -> list[Column]:
    """The columns of the groups and the scatter. Strong groups' line ratios can be refined."""
    strong = sorted(counts, key=lambda name: -counts[name])[:_ADJUSTED_GROUPS]
    columns = []
    for name in counts:
        group, *piled = parts(name)
        adjustable = {}
        if name in strong and counts[name] > _ADJUSTED_COUNTS and not piled:
            for family in _ADJUSTABLE.get(group.family, ()):
                part = Group(group.symbol, family)
                if (lines := of_entry(str(part), model, beam)).weights.any():
                    adjustable[f"adjust.{part}"] = lines
        columns.append(Column(of_entry(name, model, beam), adjustable))
    return columns + [Column(e) for e in besides_elements(model, beam)]


def _free(columns: list[Column], model: Model) -> list[str]:
    """The keys of the values to refine."""
    free = [*refine.SCALE, *refine.WIDTH, "shape.tail", "shape.tail_slope", "shape.step"]
    if model.shape.long_tail:
        free += ["shape.long_tail", "shape.long_tail_slope"]
    if any(column.whole.compton for column in columns):
        free += [*refine.COMPTON, "compton.high_tail", "scatter_shift"]
    return free + [key for column in columns for key in column.adjustable]


def _refined(
    target: Target, columns: list[Column], values: Values, model: Model, trials: int
) -> refine.Refined:
    free = _free(columns, model)
    values = dict.fromkeys(free, 1.0) | values
    return refine.refine(
        target, columns, values, free, extra=all_pileup(target, values), trials=trials
    )


def _finished(
    target: Target, model: Model, beam: Beam | None, values: Values, counts: dict[str, float]
) -> Contents:
    """Refine everything, and then again without what the spectrum does not call for."""
    columns = _columns(counts, model, beam)
    full = _refined(target, columns, values, model, trials=25)
    neutral = {key: 1.0 for key in full.errors if key.startswith("adjust.")}
    optional = ("shape.tail", "shape.step", "compton.high_tail", "scatter_shift")
    neutral |= {key: 0.0 for key in optional if key in full.errors}
    idle = {
        k: v for k, v in neutral.items() if abs(full.values[k] - v) < _SIGNIFICANT * full.errors[k]
    }
    if "shape.step" not in idle and not _step_matters(target, columns, full):
        idle["shape.step"] = 0.0
    if "shape.tail" in idle and not _tail_matters(target, columns, full):
        idle["shape.tail_slope"] = model.shape.tail_slope
    else:
        idle.pop("shape.tail", None)
    free = [key for key in full.errors if key not in idle]
    values = refine.refine(
        target, columns, full.values | idle, free, extra=all_pileup(target, values)
    ).values

    adjust = dict(model.adjust)
    for key in (key for key in free if key.startswith("adjust.")):
        before = adjust.get(name := key.removeprefix("adjust."), Adjustment())
        adjust[name] = before.model_copy(update={"ratio": round(before.ratio * values[key], 3)})
    return Contents(model.changed(adjust=adjust), values, columns, counts)


def _step_matters(target: Target, columns: list[Column], full: refine.Refined) -> bool:
    """Whether the step survives a more flexible continuum. It must, as its counts go into maps."""
    supple = replace(target, sigmas_per_knot=target.sigmas_per_knot / 2)
    free, extra = ("shape.tail", "shape.tail_slope", "shape.step"), all_pileup(target, full.values)
    again = refine.refine(supple, columns, full.values, free, extra=extra, trials=5)
    # Its misfit is smooth, so it does not average out over the channels of a bin.
    error = again.errors["shape.step"] * math.sqrt(target.step)
    return again.values["shape.step"] > _SIGNIFICANT * error


def _tail_matters(target: Target, columns: list[Column], full: refine.Refined) -> bool:
    """Whether the fit is clearly worse without a tail."""
    # A tail's area trades against its slope, so its standard error says too little.
    without = full.values | {"shape.tail": 0.0}
    best = refine.refine(
        target,
        columns,
        without,
        (*refine.SCALE, *refine.WIDTH, "shape.step"),
        extra=all_pileup(target, without),
        trials=5,
    )
    return best.misfit - full.misfit > _SIGNIFICANT**2 * 2 * target.per_channel(full.misfit)
