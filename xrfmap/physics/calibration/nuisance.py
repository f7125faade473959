"""Columns for what a spectrum holds besides the lines of its elements."""

import numpy as np

from xrfmap.physics import absorption
from xrfmap.physics.calibration.refine import Values, calibration_of, render
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.emission import Emission, of_entry
from xrfmap.physics.excitation import Beam
from xrfmap.physics.groups import parts
from xrfmap.physics.model import Model, Sensor

SCATTER_ANGLES = (70, 90, 105, 120, 140, 165)
_WEAK_LINE = 0.05  # of its group's counts
_WEAK_LINE_DOUBT = 0.25


def nuisances(target: Target, values: Values, scatter: list[Emission]) -> np.ndarray:
    """The columns for scatter at any angle, the zero peak and pile-up."""
    zero = [Emission.plain("zero", np.zeros(1), np.ones(1))]
    # The processor makes the zero peak, which need not be as wide as the lines' noise implies.
    widths = [{"resolution.noise": share * values["resolution.noise"]} for share in (0.5, 1, 1.6)]
    columns = [render(zero, values | width, target.channels) for width in widths]
    columns += [render([e for e in scatter if not e.compton], values, target.channels)]
    comptons = [emission for emission in scatter if emission.compton]
    shapes_tried = [{"compton.angle": angle, "compton.tail": 0.0} for angle in SCATTER_ANGLES]
    shapes_tried += [{"compton.tail": 9.0, "compton.tail_slope": slope} for slope in (4.0, 12.0)]
    columns += [render(comptons, values | shape, target.channels) for shape in shapes_tried]
    return np.hstack([*columns, all_pileup(target, values)])


def all_pileup(target: Target, values: Values) -> np.ndarray:
    """One column for the sums of any two photons, as they would be in a uniform sample."""
    zero = -values["calibration.offset"] / values["calibration.gain"]
    doubled = np.convolve(target.counts, target.counts)
    at = 2 * target.channels[0] - zero + target.step * np.arange(len(doubled))
    return np.interp(target.channels, at, doubled, left=0)[:, None]


def weak_line_doubt(
    target: Target, values: Values, counts: dict[str, float], model: Model, beam: Beam | None
) -> np.ndarray:
    """The counts by which each channel may be off, as weak L and M lines are poorly tabulated."""
    doubt = np.zeros(len(target.channels))
    for name, count in counts.items():
        group, *piled = parts(name)
        if group.shell != "K" and not piled:
            whole = of_entry(name, model, beam)
            weak = whole.scaled(whole.weights < _WEAK_LINE * whole.weights.sum())
            curves = render([whole, weak], values, target.channels)
            doubt += count * curves[:, 1] / max(curves[:, 0].sum(), 1e-300)
    return _WEAK_LINE_DOUBT * doubt


def escape_peaks(target: Target, values: Values, sensor: Sensor) -> np.ndarray:
    """Estimate the counts in each channel that are escape peaks of the measured spectrum."""
    energy = calibration_of(values).energy(target.channels)
    knots = np.linspace(max(energy[0], 0.5), max(energy[-1], 1), 120)
    peaks = np.zeros(len(energy))
    for loss, fraction in absorption.escapes(sensor, knots):
        lost = target.counts * np.interp(energy, knots, fraction)
        peaks += np.interp(energy + loss, energy, lost, right=0)
    return peaks
