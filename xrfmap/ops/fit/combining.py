"""Add up the detectors' fits, making up for a detector that cannot be used in a pixel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrfmap.kernels.device import CPU, Array, Device
from xrfmap.ops.fit.detectors import DetectorFit, SampledScan, in_stretches
from xrfmap.ops.fit.diffraction import Diffraction

# A component's own shares count once its counts in the sample are this many standard errors.
_TRUSTED = 10
# A detector that counts nothing where it should count this many has dropped out.
_DROPPED_OUT = 25


@dataclass(frozen=True, eq=False)
class Shares:
    """The share of the counts that each detector usually has, once corrected for exposure.

    Attributes
    ----------
    of_all
        Each detector's share of all counts, as (detector, 1).
    of_each
        Each detector's share of each component, as (detector, component, 1).
    diffraction
        The finder of diffraction peaks, if the fit looks for them.
    """

    of_all: np.ndarray
    of_each: np.ndarray | None = None
    diffraction: Diffraction | None = None

    @classmethod
    def from_sample(
        cls,
        sampled: SampledScan,
        fits: Sequence[DetectorFit],
        factors: np.ndarray,
        rows: np.ndarray,
        diffraction: bool,
    ) -> "Shares":
        """Measure the shares in a sample, given the exposure `factors` and `rows` of its pixels."""
        counts = sampled.counts()
        factors = factors * np.array([[unit.value] for unit in sampled.units.values()])
        expected = counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / max(counts.sum(), 1)
        usual = (np.isfinite(factors) & ((counts != 0) | (expected < _DROPPED_OUT))).all(axis=0)
        usual, factors = usual | ~usual.any(), np.nan_to_num(factors)
        of_all = np.abs((usual * counts * factors).sum(axis=1, keepdims=True)) + 1e-100
        of_all /= of_all.sum()
        if len(fits) == 1:
            return cls(of_all)

        # One detector at a time, unless they must be compared.
        spectra: Iterable[np.ndarray] = (
            sampled.sample.spectra[fit.detectors[0]] / np.float32(fit.unit.value) for fit in fits
        )
        responses: Iterable[np.ndarray] = (fit.responses() for fit in fits)
        finder = None
        if diffraction and len(rows):
            spectra, responses = list(spectra), list(responses)
            templates = [fit.columns.template for fit in fits]
            finder = Diffraction(templates, responses, spectra, [f.drift.at(rows) for f in fits])
            usual &= ~disturbed(finder, CPU, fits, spectra, rows)[1]
        values, variance = [], 1e-100
        for fit, own, response, factor in zip(fits, spectra, responses, factors, strict=True):
            weights, at = np.where(usual, factor, 0), slice(*fit.columns.template.channels)
            total = fit.drift.weighted_sum(rows, own, weights)[at]
            values.append(np.maximum(total @ response, 0))
            variance += np.abs(total) @ response**2 * (weights**2).sum() / (weights.sum() + 1e-100)
        # The weaker a component, the more its shares are those of all counts.
        prior = _TRUSTED**2 * variance / (sum(values) + np.sqrt(variance))
        of_each = values + prior * of_all
        return cls(of_all, (of_each / of_each.sum(axis=0))[..., None], finder)

    def pooled(self, xp: Any, factors: Array) -> tuple[Array, Array, Array]:
        """Work out how to correct the sum of detectors that have (detector, pixel) `factors`.

        Returns the sum's factor; weights that correct the detectors against each other and keep
        their total; and the value of one count in the sum under those weights.
        """
        shares = xp.where(xp.isnan(factors), 0, xp.asarray(self.of_all))
        factors = xp.where(xp.isnan(factors), 1, factors)
        with np.errstate(all="ignore"):
            common = 1 / (shares / factors).sum(axis=0)
            weights = xp.where(shares > 0, factors / (common * shares.sum(axis=0)), 0)
            return common, weights, (shares * weights).sum(axis=0) / shares.sum(axis=0)

    def dropped_out(self, xp: Any, fitted: Array, is_empty: Array) -> Array:
        """Whether each (detector, pixel) is empty although it should have many counts.

        `fitted` holds the counts in all peaks of each pixel.
        """
        shares = xp.asarray(self.of_all)
        return is_empty & (fitted * shares > _DROPPED_OUT * (1 - shares))

    def standing_in(self, xp: Any, usable: Array) -> Array:
        """The (detector, component, pixel) factors that make up for what is not `usable`."""
        shares = (usable * xp.asarray(self.of_each, np.float32)).sum(axis=0)
        with np.errstate(all="ignore"):
            return xp.where(usable.all(axis=0), np.float32(1), usable / shares)


def disturbed(
    finder: Diffraction,
    device: Device,
    fits: Sequence[DetectorFit],
    counts: Sequence[Array],
    rows: np.ndarray,
) -> tuple[Array, Array]:
    """Call `Diffraction.disturbed` for each group of pixels that share one drift."""
    xp, components = device.xp, fits[0].columns.template.peaks.shape[1]
    found = xp.zeros((len(fits), components, len(rows)), bool), xp.zeros(len(rows), bool)
    for stretches, at in in_stretches(device, [fit.drift for fit in fits], rows):
        moves = [fit.drift.moves[stretch] for fit, stretch in zip(fits, stretches, strict=True)]
        found[0][..., at], found[1][at] = finder.disturbed(xp, [each[at] for each in counts], moves)
    return found
