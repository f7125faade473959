"""Find the beam's energy from its scatter peaks, once the energy scale is known."""

from dataclasses import replace

from xrfmap.physics import atoms, shapes
from xrfmap.physics.calibration.identify import first_selection
from xrfmap.physics.calibration.nuisance import weak_line_doubt
from xrfmap.physics.calibration.peaks import Peaks, last_peaks
from xrfmap.physics.calibration.refine import Values, calibration_of
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.excitation import beam_of
from xrfmap.physics.groups import parts
from xrfmap.physics.model import Model

_PEAKS_TRIED = 3
# What the scatter must take off chi-squared: more than any element that might stand in for it.
_EVIDENCE = 100.0


def scattered_energy(
    target: Target, peaks: Peaks, model: Model, values: Values, peak: float | None = None
) -> float | None:
    """The keV of the beam that best explains the spectrum's end, or None if no scatter shows.

    `peak` is the keV of the peak that may be scatter. By default the last few are tried.
    """
    counts = first_selection(target, model, None, values).counts()
    target = replace(target, doubt=weak_line_doubt(target, values, counts, model, None))
    scale = calibration_of(values)
    edge = max(atoms.lowest_edge(group) for name in model.lines for group in parts(name))

    def score(energy: float | None, scatter: bool = True) -> float:
        trial = model.changed(incident_energy=energy, escape=True, scatter=scatter)
        return first_selection(target, trial, beam_of(trial, None), values).score

    last = [e for e in scale.energy(last_peaks(target.spectrum, peaks)).tolist() if e > edge]
    # A peak may be the elastic one, or the Compton peak at a right angle.
    trials = [
        round(energy, 2)
        for at in ([peak] if peak else last[:_PEAKS_TRIED])
        for energy in (at, at / (1 - at / shapes.ELECTRON_KEV))
    ]
    scores = {energy: score(energy) for energy in trials}
    best = min(scores, key=scores.__getitem__, default=None)
    if best is None:
        return None
    # An energy can also help by changing the ratios of L lines, which is no sign of the beam.
    without = min(score(None), score(best, scatter=False))
    return best if scores[best] < without - _EVIDENCE else None
