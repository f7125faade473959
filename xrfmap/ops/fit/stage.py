"""A fit bound to its input. Detectors with columns of their own are fitted apart, then added."""

import copy
from typing import Any

import numpy as np

from xrfmap.fields import Coordinate, Field
from xrfmap.grid import Window
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Arrays, Block, Stage, Summary, Survey
from xrfmap.ops.fit.methods import METHODS, Method
from xrfmap.ops.fit.templates import Setup, Template
from xrfmap.physics import agreement, continuum
from xrfmap.physics.blas import one_blas_thread

_SPECTRA = ("sum_spectrum", "fitted_spectrum", "fitted_background")
# A column with less than this share of its squared length outside the continuum is part of it.
_SMOOTH = 0.01


class FitStage(Stage):
    def __init__(
        self, field: Field, setup: Setup, method: str, background: bool, rcond: float
    ) -> None:
        self.setup, self.method, self.background, self.rcond = setup, method, background, rcond
        kind, names, first = METHODS[method], list(setup.names), setup.templates[0]
        self.fits: tuple[Method, ...] = ()
        self.per_detector = len(setup.templates) > 1
        self.sampled = kind.sampled
        starts, stops = zip(*(template.channels for template in setup.templates), strict=True)
        self.channels = (min(starts), max(stops))
        self.resolved = setup.resolved
        self.warnings = setup.warnings
        if background and kind.sampled:
            self.warnings += _lost_in_continuum(setup.names, first.peaks)
        # The kernel's rows, their sum over detectors, and the projections of `weighted`.
        self.bytes_per_pixel = 4 * (8 * len(names) + 40)

        channels = np.arange(*first.channels)
        coords = {"channel": Coordinate("channel", channels)}
        if first.calibration is not None:
            coords["energy"] = Coordinate("channel", first.calibration.energy(channels), "keV")
        spectrum = Field(("channel",), channels.shape, np.dtype(np.float64), coords)
        self.outputs = {
            "data": field.stack(names, np.float32, units="counts", **setup.attrs),
            **{name: field.stack(names, np.float32, units="counts") for name in kind.stacks},
            **{name: field.image(np.float32) for name in (*kind.images, kind.quality)},
            **dict.fromkeys(_SPECTRA, spectrum),
        }

    @one_blas_thread()
    def prepare(self, survey: Survey) -> Stage:
        # Without a sample, every sum below is 0.
        totals = survey.sample() if self.sampled else np.zeros((len(self.setup.templates), 0))
        totals = totals if self.per_detector else totals.sum(axis=0, keepdims=True)
        ready = copy.copy(self)
        ready.fits = tuple(
            METHODS[self.method](t, self.background, self.rcond, total[slice(*t.channels)])
            for t, total in zip(self.setup.templates, totals, strict=True)
        )
        return ready

    def compute(self, block: Block) -> dict[str, Array]:
        device, pixels = block.device, block.core.pixels
        kernel = device.kernels(self.method)
        valid = None if block.valid is None else block.valid.reshape(pixels)
        cubes: Array = block.detectors if self.per_detector else [block.data]
        fitted = [
            kernel.fit(fit.problem, cube.reshape(pixels, -1), valid)
            for fit, cube in zip(self.fits, cubes, strict=True)
        ]
        totals = {f"total_{index}": total for index, (_, total) in enumerate(fitted)}
        rows = sum((maps for maps, _ in fitted[1:]), fitted[0][0])
        kind, lines = METHODS[self.method], len(self.setup.names)
        return totals | {"rows": kind.finish_rows(rows, lines, device.xp)}

    def conclude(self, results: Arrays, core: Window) -> Arrays:
        kind, rows = METHODS[self.method], results.pop("rows")
        results |= kind.maps(rows.reshape(-1, *core.shape), len(self.setup.names))
        quality = results[kind.quality]
        if not np.isfinite(total := quality.sum(dtype=np.float64)):
            quality = quality[np.isfinite(quality)]
            total = quality.sum(dtype=np.float64)
        return results | {"pixels": np.asarray(quality.size), "quality": total}

    @one_blas_thread()
    def finish(self, merged: Arrays) -> Summary:
        kind, first, pixels = METHODS[self.method], self.setup.templates[0], int(merged["pixels"])
        spectra = np.zeros((len(_SPECTRA), len(first.peaks)))
        verdicts: list[tuple[Template, agreement.Agreement]] = []
        for index, (template, fit) in enumerate(zip(self.setup.templates, self.fits, strict=True)):
            total = merged[f"total_{index}"]
            if total.any():
                peaks, background = fit.curves(total)
                spectra += [
                    _moved(c, template, first) for c in (total, peaks + background, background)
                ]
                verdicts.append((template, _judged(total, template)))

        attrs: dict[str, Any] = {
            "method": self.method,
            "channels": list(first.channels),
            "lines": [
                {"label": label, "energy": energy, "component": component}
                for label, energy, component in self.setup.lines
            ],
            "pixels": pixels,
            f"mean_{kind.quality}": float(merged["quality"]) / pixels if pixels else None,
            "unexplained": max((verdict.unexplained for _, verdict in verdicts), default=0.0),
            "agrees": all(verdict.agrees for _, verdict in verdicts),
        }
        warnings = _disagreement(verdicts) if verdicts else ["the fit range holds no counts at all"]
        # Only now is it known which detectors are dead, and so need no calibration.
        if lacking := [t.detector for t, _ in verdicts if t.detector in self.setup.undescribed]:
            warnings.append(
                f"the model has no entry for the detectors {', '.join(map(str, lacking))}, so "
                "they were fitted with the calibration that all share"
            )
        if "unconverged" in merged:
            attrs["unconverged"] = int(merged["unconverged"])
            if attrs["unconverged"]:
                warnings.append(f"{attrs['unconverged']:,} of {pixels:,} pixels did not converge")
            if negative := int(merged["negative"]):
                warnings.append(
                    f"{negative:,} of {pixels:,} spectra hold negative values, which are no counts "
                    "and were fitted as 0; method: weighted takes them as they are"
                )
        return Summary(dict(zip(_SPECTRA, spectra, strict=True)), attrs, tuple(warnings))


def _lost_in_continuum(names: tuple[str, ...], peaks: np.ndarray) -> tuple[str, ...]:
    smooth = continuum.smooth_columns(peaks)
    overlaps = smooth.T @ peaks
    shared = (overlaps * np.linalg.solve(smooth.T @ smooth, overlaps)).sum(axis=0)
    distinct = 1 - shared / np.einsum("ij,ij->j", peaks, peaks)
    if len(peaks) < len(names) + smooth.shape[1]:
        distinct[:] = 0
    if lost := [name for name, share in zip(names, distinct, strict=True) if share < _SMOOTH]:
        return (
            f"{', '.join(lost)} cannot be told apart from the continuum that the fit adds; if the "
            "columns describe the background too, set background: false",
        )
    return ()


def _moved(spectrum: np.ndarray, own: Template, onto: Template) -> np.ndarray:
    """One detector's counts in the channels of another."""
    return spectrum if own is onto else agreement.rebinned(spectrum, own.edges(), onto.edges())


def _judged(total: np.ndarray, template: Template) -> agreement.Agreement:
    scale = template.calibration or continuum.NOMINAL_CALIBRATION
    return agreement.judge(total, template.peaks, -scale.offset / scale.gain - template.channels[0])


def _disagreement(verdicts: list[tuple[Template, agreement.Agreement]]) -> list[str]:
    faults = [
        verdict.fault + (f" in detector {template.detector}" if template.detector else "")
        for template, verdict in verdicts
        if not verdict.agrees
    ]
    if not faults:
        return []
    return [
        f"THE FIT DOES NOT MATCH THE SUM SPECTRUM: {'; '.join(faults)}. Do not trust these maps "
        "until you have checked the calibration and the lines; `xrfmap calibrate` refines them"
    ]
