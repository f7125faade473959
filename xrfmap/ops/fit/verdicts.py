"""Whether a fit agrees with the sum spectrum, and whether each of its components is there."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import ndtri

from xrfmap.fields import Calibration
from xrfmap.grid import Shape, Window, ceil_div
from xrfmap.kernels.cpu import patches
from xrfmap.ops.base import Arrays
from xrfmap.ops.fit.templates import Template
from xrfmap.physics import absorption, agreement, continuum, look_alikes, misfit, shapes, unfitted
from xrfmap.physics.groups import parts
from xrfmap.physics.model import Model

# An unfitted peak with this share of the counts in peaks means that the fit does not agree.
_LARGE_PEAK = 0.005
# The deviations by which a map's mean must stand out, and the chance that noise makes a patch.
_MEAN_STANDS_OUT, _BY_CHANCE = 4.0, 1e-3
# An unfitted or sum peak has no map. A patch is taken to hold up to this many times its share.
_CONCENTRATED = 50.0
_BINS_IN_FWHM, _FEWEST_BINS = 3.5, 16


@dataclass(frozen=True, eq=False)
class Summed:
    """A sum of one detector's spectra, or of all where they share their columns.

    Attributes
    ----------
    continuum, weights
        The signed fit's continuum as (channel, column), and its weights.
    spectrum
        In counts, over the fit range.
    """

    template: Template
    continuum: np.ndarray
    weights: np.ndarray
    spectrum: np.ndarray


class Judge:
    """Gathers what the pieces of a map say about each component, and then gives the verdicts.

    `model` is None with a basis. `sample` shows how far the peaks' shapes can be trusted.
    """

    def __init__(
        self, names: tuple[str, ...], model: Model | None, sample: list[Summed], map_shape: Shape
    ) -> None:
        self.names, self.model, self.map_shape = names, model, map_shape
        binned = _Binned(names, model, sample)
        fit = misfit.Fit(binned.spectrum, binned.peaks, binned.loose, satellites=True)
        self.leaks = np.ascontiguousarray(fit.leaks(binned.responses))
        np.fill_diagonal(self.leaks, 0)

    def tally(self, values: np.ndarray, sigma: np.ndarray, core: Window) -> Arrays:
        """Of one piece's signed fit, as (component, y, x) in any unit."""
        best, unfinished, sums = patches.of_piece(values, sigma, self.leaks, core, self.map_shape)
        return {"verdict_best": best, "verdict_unfinished": unfinished, "verdict_sums": sums}

    def merge(self, first: Arrays, second: Arrays) -> Arrays:
        one, other = first["verdict_best"], second["verdict_best"]
        best = np.where(one[..., :1] > other[..., :1], one, other)
        both = np.concatenate([first["verdict_unfinished"], second["verdict_unfinished"]])
        return {
            "verdict_best": best,
            "verdict_unfinished": patches.joined(best, both, self.leaks, self.map_shape, False),
            "verdict_sums": first["verdict_sums"] + second["verdict_sums"],
        }

    def finish(self, tally: Arrays, totals: list[Summed]) -> tuple[dict[str, Any], list[str]]:
        """The fit's attributes and warnings. `totals` are those of the detectors with counts."""
        attrs: dict[str, Any] = {
            "verdicts": dict.fromkeys(self.names, "not detected"),
            "look_alikes": {},
            "unfitted_peaks": [],
            "unexplained": 0.0,
            "agrees": True,
        }
        if not totals:
            return attrs, ["the fit range holds no counts at all"]
        agreements = [_agreement(total) for total in totals]
        faults = [
            one.fault + (f" in detector {total.template.detector}" * bool(total.template.detector))
            for one, total in zip(agreements, totals, strict=True)
            if not one.agrees
        ]
        binned = _Binned(self.names, self.model, totals)
        found, fit = unfitted.search(
            binned.spectrum, binned.peaks, binned.loose, list(self.names), binned.groups
        )
        # On a wrong scale, or on none, a peak's energy says nothing.
        if totals[0].template.calibration and not any(one.off_scale for one in agreements):
            attrs["unfitted_peaks"] = peaks = _listed(found, fit)
            faults += _large(peaks, fit)
        attrs |= self._verdicts(tally, binned, found, fit.with_satellites())
        attrs |= {"unexplained": max(one.unexplained for one in agreements), "agrees": not faults}
        warning = (
            f"THE FIT DOES NOT MATCH THE SUM SPECTRUM: {'; '.join(faults)}. Do not trust these "
            "maps until you have checked the calibration and the lines; `xrfmap calibrate` refines "
            "them"
        )
        return attrs, [warning] if faults else []

    def _verdicts(
        self, tally: Arrays, binned: "_Binned", found: list[unfitted.Peak], fit: misfit.Fit
    ) -> dict[str, Any]:
        count, (total, variance) = len(self.names), tally["verdict_sums"]
        in_sum = (fit.amounts > _MEAN_STANDS_OUT * fit.sigma)[:count]
        in_mean = in_sum & (total > 2 * np.sqrt(variance))
        stands_out = in_mean | self._in_patches(tally, binned, fit)
        names = [*self.names, *(peak.candidates[0] if peak.candidates else "" for peak in found)]
        unsure = np.array([*~stands_out, *(bool(peak.candidates) for peak in found)], bool)
        verdicts, alike = {}, {}
        for index, name in enumerate(self.names):
            if not stands_out[index]:
                rivals = [
                    names[i] for i in look_alikes.fitted(fit, index, unsure, _MEAN_STANDS_OUT)
                ]
            elif binned.groups:
                rivals = look_alikes.unlisted(fit, names, index, binned.groups, bool(in_sum[index]))
            else:
                rivals = []
            verdicts[name] = "detected" if stands_out[index] else "not detected"
            if rivals:
                verdicts[name], alike[name] = "doubtful", rivals
        return {"verdicts": verdicts, "look_alikes": alike}

    def _in_patches(self, tally: Arrays, binned: "_Binned", fit: misfit.Fit) -> np.ndarray:
        """Which components have a patch that stands out, also from what has no map of its own."""
        best, responses, count = tally["verdict_best"].copy(), binned.responses, len(self.names)
        patches.joined(best, tally["verdict_unfinished"], self.leaks, self.map_shape, True)
        in_counts = responses**2 @ np.abs(binned.spectrum.counts) + 1e-300
        unit = np.sqrt(tally["verdict_sums"][1] / in_counts) + 1e-100
        excess, variance = best[..., 1] / unit, best[..., 2] / unit**2

        ny, nx = self.map_shape
        tried = np.array([[ceil_div(ny, 2**n) * ceil_div(nx, 2**n)] for n in range(len(best))])
        unmapped = fit.peaks[:, count:] * fit.amounts[count:]
        added = (responses @ np.column_stack([unmapped, fit.sum_peaks])).clip(0).sum(axis=1)
        excess -= 1.5 * added * np.minimum(_CONCENTRATED / tried, 1)
        # The variance tells how much continuum lies under a patch.
        rough = 2 * np.abs(responses @ fit.continuum) / in_counts + 3 * fit.roughness
        excess -= np.minimum(rough, 0.5) * variance
        # With few counts, a variance lacks the counts that happened not to come.
        variance += (responses**2).max(axis=1)
        needed = np.maximum(-ndtri(_BY_CHANCE / len(best) / tried), patches.LEAST)
        return (excess > needed * np.sqrt(variance)).any(axis=0)


class _Binned:
    """The detectors' sums as one spectrum, in bins on the scale of the one with the most counts.

    `responses` (component, bin) take a spectrum to the counts that the signed fit gives.
    """

    def __init__(self, names: tuple[str, ...], model: Model | None, sums: list[Summed]) -> None:
        sizes = np.array([np.abs(one.spectrum).sum() for one in sums]) + 1e-100
        main = sums[sizes.argmax()]
        template, channels = main.template, len(main.spectrum)
        width = continuum.peak_width(template.peaks)
        step = max(int(min(width / _BINS_IN_FWHM, channels / (2 * len(names) + _FEWEST_BINS))), 1)
        stop = channels // step * step
        edges = template.edges()[: stop + 1 : step]

        def binned(values: np.ndarray, one: Summed = main) -> np.ndarray:
            if one is main:
                return values[:stop].reshape(stop // step, step, *values.shape[1:]).sum(axis=1)
            return np.apply_along_axis(agreement.rebinned, 0, values, one.template.edges(), edges)

        counts = np.array([binned(one.spectrum, one) for one in sums], np.float64).sum(axis=0)
        self.peaks = np.average([binned(one.template.peaks, one) for one in sums], 0, sizes)
        matrix = np.hstack([binned(template.peaks), binned(main.continuum)])
        weighed = matrix.T / binned(1 / main.weights)
        gram = weighed @ matrix
        gram[np.diag_indices_from(gram)] += 1e-9 * np.diag(gram) + 1e-300
        self.responses = np.linalg.inv(gram)[: len(names)] @ weighed

        energy, self.groups = (edges[:-1] + edges[1:]) / 2, None
        widths = np.full(len(energy), width / step)
        escapes: list[tuple[float, np.ndarray]] = []
        self.loose = np.zeros(self.peaks.shape, bool)
        if model is not None:
            first = template.channels[0]
            self.groups, escapes = _tables(
                model.model_dump_json(), template.calibration, (first, first + stop), step
            )
            own = model.detectors.get(template.detector or "")
            sigma = shapes.sigma((own and own.resolution) or model.resolution, energy)
            widths = np.maximum(shapes.FWHM_PER_SIGMA * sigma / np.diff(edges), 1)
            distance = np.abs(np.arange(len(energy))[:, None] - self.peaks.argmax(axis=0))
            # Scatter has no exact shape, and the weaker L and M lines are poorly tabulated.
            shells = np.array([parts(n)[0].shell if n in model.groups else "" for n in names])
            self.loose = (shells == "") | ((shells != "K") & (distance > widths[:, None]))
        # A basis that is fitted without a continuum may have one among its columns.
        has_continuum = model is not None or main.continuum.size
        smooth = (
            binned(continuum.smooth_columns(template.peaks)) if has_continuum else matrix[:, :0]
        )
        self.spectrum = misfit.Spectrum(counts, energy, widths, smooth, tuple(escapes))


@lru_cache(maxsize=4)
def _tables(
    model_json: str, calibration: Calibration, channels: tuple[int, int], step: int
) -> tuple[look_alikes.Groups, list[tuple[float, np.ndarray]]]:
    """The groups' columns and the escape peaks, which the maps of a batch share."""
    model, axis = Model.model_validate_json(model_json), calibration.energy(np.arange(*channels))
    escapes = absorption.escapes(model.sensor, axis[step // 2 :: step].clip(0.5))
    return look_alikes.Groups(model, axis, step), escapes


def _agreement(total: Summed) -> agreement.Agreement:
    template = total.template
    scale = template.calibration or continuum.NOMINAL_CALIBRATION
    zero = -scale.offset / scale.gain - template.channels[0]
    return agreement.judge(total.spectrum, template.peaks, zero)


def _listed(found: list[unfitted.Peak], fit: misfit.Fit) -> list[dict[str, Any]]:
    """The peaks that are still significant beside each other, the largest first."""
    first = len(fit.amounts) - len(found)
    peaks: list[dict[str, Any]] = [
        {
            "energy": round(peak.energy, 3),
            "counts": round(amount * peak.share),
            "candidates": list(peak.candidates),
        }
        for peak, amount, sigma in zip(found, fit.amounts[first:], fit.sigma[first:], strict=True)
        if peak.share and amount > unfitted.SIGNIFICANT * sigma
    ]
    return sorted(peaks, key=lambda peak: -peak["counts"])


def _large(peaks: list[dict[str, Any]], fit: misfit.Fit) -> list[str]:
    """What is wrong, if any of `peaks` is too large to leave out."""
    large = [
        f"{peak['energy']:.2f} keV ({' or '.join(peak['candidates'][:2]) or 'no known line'})"
        for peak in peaks
        if peak["counts"] > _LARGE_PEAK * fit.sizes.sum()
    ]
    return (
        [f"it leaves out the peak{'s' * (len(large) > 1)} at {', '.join(large)}"] if large else []
    )
