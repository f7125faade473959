"""The whole calibration: from each detector's sum spectrum to a model and its fitted curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from xrfmap.errors import InputError
from xrfmap.fields import Calibration, Detector
from xrfmap.physics import shapes
from xrfmap.physics.calibration import align, candidates, doubts, refine
from xrfmap.physics.calibration.beam import scattered_energy
from xrfmap.physics.calibration.contents import REFINING, Contents, find_contents
from xrfmap.physics.calibration.peaks import find_peaks
from xrfmap.physics.calibration.refine import Values
from xrfmap.physics.calibration.scale import find_scale
from xrfmap.physics.calibration.target import Target
from xrfmap.physics.columns import LOWEST_DEFAULT_KEV, Design, design, fit_range
from xrfmap.physics.excitation import Beam, beam_of
from xrfmap.physics.groups import parts
from xrfmap.physics.model import Model, Resolution

_FEWEST_COUNTS = 200


@dataclass(frozen=True, eq=False)
class Calibrated:
    """A refined model, and its fit to the sum spectrum with the detectors aligned.

    `spectrum` has every channel. `continuum` and the columns of `design`, whose `areas` are
    counts, cover the fit range.
    """

    model: Model
    spectrum: np.ndarray
    design: Design
    areas: np.ndarray
    continuum: np.ndarray
    warnings: tuple[str, ...]

    @property
    def measured(self) -> np.ndarray:
        return self.spectrum[slice(*self.design.channels)]

    @property
    def fitted(self) -> np.ndarray:
        return self.design.matrix @ self.areas + self.continuum

    @property
    def reduced_chi2(self) -> float:
        return float(np.mean((self.measured - self.fitted) ** 2 / np.maximum(self.fitted, 1)))


def calibrate(
    spectra: np.ndarray,
    start: Model,
    *,
    detectors: Sequence[Detector] = (),
    calibration: Calibration | None = None,
) -> Calibrated:
    """Refine `start` on sum spectra, (detector, channel). If it has no lines, find them.

    `calibration` and those of `detectors` are what the data's file says. Like the model's, they
    are a first guess, and given up if the peaks are clearly elsewhere.
    """
    spectra = _as_counts(np.atleast_2d(spectra))
    if not (start.lines or start.scatter):  # or else the scatter would pass for elements
        start = start.changed(scatter=True)
    beam = beam_of(start, None)
    if beam is None and not start.lines:
        raise InputError("the beam's energy is needed to tell scatter from elements: give --energy")
    detectors = detectors or [Detector(str(index)) for index in range(len(spectra))]
    reference = int(spectra.sum(axis=1).argmax())
    lines, warnings = _aligned(spectra, detectors, reference)
    combined = np.sum([align.resampled(spectra[i], line) for i, line in lines.items()], axis=0)

    own = start.detectors.get(detectors[reference].name)
    stated = [
        scale.calibration() for scale in (own and own.calibration, start.calibration) if scale
    ]
    given = [*stated[:1], *filter(None, [detectors[reference].calibration or calibration])]
    peaks = find_peaks(combined)
    escaping = start if "escape" in start.model_fields_set else start.changed(escape=True)
    possible = candidates.elements(escaping, beam, beam.highest if beam else np.inf)
    if beam is not None and not possible:
        raise InputError(f"a beam of {beam.highest:g} keV excites no lines that can be fitted")
    scale = find_scale(combined, peaks, start, beam, possible, given)
    values = scale.values | {f"shape.{key}": value for key, value in start.shape}

    if beam is None and start.scatter is True:
        whole = start.changed(
            range=_usable_range(combined, values, None, peaks.sigma), channels=None
        )
        ends = fit_range(whole, None, refine.calibration_of(values), len(combined))
        everything = Target(combined, *ends, peaks.sigma, REFINING)
        if energy := scattered_energy(everything, peaks, start, values):
            start = start.changed(incident_energy=energy)
            beam = beam_of(start, None)
            warnings.append(
                f"the beam's energy was taken from its scatter, as {energy:g} keV; if that is "
                "wrong, give --energy"
            )
    if start.range is None and start.channels is None:
        start = start.model_copy(
            update={"range": _usable_range(combined, values, beam, peaks.sigma)}
        )
    channels = fit_range(start, beam, refine.calibration_of(values), len(combined))
    target = Target(combined, *channels, peaks.sigma, REFINING)
    contents = find_contents(target, start, beam, values)
    model = _model(contents)
    columns = design(model, len(combined))
    # Weighted by noise alone, as the pixels will be, so that these are the counts of the maps.
    fitted = Target(combined, *columns.channels, peaks.sigma, tolerance=0)
    areas, smooth = np.split(fitted.solve(columns.matrix)[0], [len(columns.names)])
    if len(lines) > 1:
        each = {i: _own_values(spectra[i], line, target, contents) for i, line in lines.items()}
        model = _with_detectors(model, each, detectors, spectra.sum(axis=1))
    result = Calibrated(model, combined, columns, areas, fitted.continuum @ smooth, ())
    # The user's own peaks are wherever they were said to be, and confirm nothing.
    guessed = {n: a for n, a in zip(columns.names, areas, strict=True) if n not in model.peaks}
    warnings += [
        *columns.warnings,
        *doubts.about_scale(
            columns.calibration.gain, given, scale.rival, None if start.lines else guessed
        ),
        *(doubts.about_beam(beam.highest, guessed) if beam and not start.lines else ()),
        *doubts.about_lines(model, contents.counts),
        *doubts.about_fit(result.measured, result.fitted),
    ]
    return replace(result, warnings=tuple(warnings))


def _as_counts(spectra: np.ndarray) -> np.ndarray:
    """Spectra that were divided by a time or a monitor, scaled back to Poisson's noise."""
    counts = np.clip(np.nan_to_num(spectra.astype(float), posinf=0), 0, None)
    total = counts.sum(axis=0)
    if not total.any():
        raise InputError("the sum spectrum is empty: there is nothing to calibrate on")
    lit = total[1:-1] > 0
    if np.array_equal(counts, counts.round()) or not lit.any():
        return counts
    # The median of a squared standard normal variable is 0.455.
    dispersion = np.median(np.diff(total, 2)[lit] ** 2 / (6 * total[1:-1][lit])) / 0.455
    return counts / max(dispersion, total.max() / 1e7) if not 0.1 < dispersion < 10 else counts


def _aligned(
    spectra: np.ndarray, detectors: Sequence[Detector], reference: int
) -> tuple[dict[int, Calibration], list[str]]:
    """For each working detector, the line from the reference's channels to its own."""
    sigma, theirs = find_peaks(spectra[reference]).sigma, detectors[reference].calibration
    lines, silent = {}, []
    for index, (spectrum, detector) in enumerate(zip(spectra, detectors, strict=True)):
        guess, ours = Calibration(0.0, 1.0), detector.calibration
        if index == reference:
            lines[index] = guess
        elif spectrum[int(12 * sigma) :].sum() < _FEWEST_COUNTS:
            silent += [detector.name] if spectrum.any() else []
        else:
            if ours and theirs:
                guess = Calibration(
                    (theirs.offset - ours.offset) / ours.gain, theirs.gain / ours.gain
                )
            lines[index] = align.mapping(spectrum, spectra[reference], sigma, guess)
    notice = f"too few counts to calibrate these detectors by themselves: {', '.join(silent)}"
    return lines, [notice] if silent else []


def _usable_range(
    counts: np.ndarray, values: Values, beam: Beam | None, sigma: float
) -> tuple[float, float]:
    """From above the electronics' threshold and noise, to the end of the scatter or the counts."""
    energy = refine.calibration_of(values).energy(np.arange(len(counts)))
    # Many processors put all that overflows in the last channel.
    smooth = ndimage.gaussian_filter1d(counts[:-2], sigma)
    first = min(int(np.searchsorted(energy, LOWEST_DEFAULT_KEV)), len(counts) // 2)
    above = smooth[first : first + int(40 * sigma)]
    floor = np.percentile(above, 25)
    if above[0] < 0.5 * floor:
        first += int(np.argmax(above >= 0.5 * floor))
    elif above[0] > 2 * floor:
        falling = (np.diff(above) < 0) & (above[1:] > 2 * floor)
        first += int(np.argmin(falling))
    high = energy[np.flatnonzero(smooth >= min(1, smooth.max() / 100))[-1]]
    if beam is not None:
        resolution = Resolution.model_construct(None, **refine.section(values, "resolution"))
        high = min(high, beam.highest + 4 * shapes.sigma(resolution, beam.highest))
    return round(float(energy[first]), 2), round(float(high), 2)


def _rounded(values: Values, name: str) -> dict[str, float]:
    if name == "calibration":
        scale = refine.section(values, name)
        return scale | {"offset": round(scale["offset"], 5), "gain": float(f"{scale['gain']:.7g}")}
    return {key: float(f"{value:.4g}") for key, value in refine.section(values, name).items()}


def _model(contents: Contents) -> Model:
    model, values = contents.model, contents.values
    single = [name for name in contents.counts if len(parts(name)) == 1]
    lines = model.lines or sorted(single, key=lambda name: (parts(name)[0].z, name))
    if not lines:
        raise InputError(
            "no element's lines were found in the sum spectrum; check the beam's energy"
        )
    sums = [name for name in contents.counts if name not in single]
    shells = {f"{group.symbol}_{group.shell}" for name in lines for group in parts(name)}
    return model.changed(
        **{
            name: _rounded(values, name)
            for name in ("calibration", "resolution", "shape", "compton")
        },
        lines=lines,
        pileup=[*model.pileup, *(name for name in sums if name not in lines)],
        scatter_shift=round(model.scatter_shift + values["scatter_shift"], 4),
        adjust={name: one for name, one in model.adjust.items() if name.startswith(tuple(shells))},
        detectors={},
    )


def _own_values(
    spectrum: np.ndarray, line: Calibration, shared: Target, contents: Contents
) -> Values:
    """One detector's scale, resolution and scattering angle, with the lines that all share."""
    scale, at_zero = refine.calibration_of(contents.values), -line.offset / line.gain
    values = contents.values | {
        "calibration.offset": float(scale.energy(np.array(at_zero))),
        "calibration.gain": (scale.gain + 2 * scale.quadratic * at_zero) / line.gain,
        "calibration.quadratic": scale.quadratic / line.gain**2,
    }
    lo, hi = np.clip(line.energy(np.array([shared.lo, shared.hi])), 0, len(spectrum)).astype(int)
    free = [*refine.SCALE, *refine.WIDTH]
    if any(column.whole.compton for column in contents.columns):
        free += refine.COMPTON
    target = Target(spectrum, lo, hi, shared.sigma * line.gain, REFINING)
    return refine.refine(target, contents.columns, values, free, trials=12).values


def _with_detectors(
    model: Model, each: dict[int, Values], detectors: Sequence[Detector], totals: np.ndarray
) -> Model:
    """The model's own calibration becomes that of the detectors' plain sum."""
    keys = [key for key in next(iter(each.values())) if key.startswith("calibration.")]
    weights = totals[list(each)]
    mean = {k: float(np.average([v[k] for v in each.values()], weights=weights)) for k in keys}
    own: dict[str, Any] = {
        detectors[i].name: {
            name: _rounded(v, name) for name in ("calibration", "resolution", "compton")
        }
        for i, v in each.items()
    }
    return model.changed(calibration=_rounded(mean, "calibration"), detectors=own)
