"""Find the diffraction peaks that single detectors see, and the components that they disturb.

Counts are summed in overlapping windows, on an energy grid that all detectors share. A window
holds a diffraction peak if the detector's own fit needs one more peak there, which rules out whole
line groups, and if the detector's share of the counts is larger there than in both flanks, which
rules out shadows and their absorption edges. A fit takes most of a peak that lies right on a line,
so a tall one is judged by that group's other lines.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xrfmap.grid import ceil_div
from xrfmap.kernels.device import Array
from xrfmap.ops.fit.templates import Template
from xrfmap.physics import continuum

# The variance of a peak in silicon grows by this many keV² for each keV.
_FANO = 4.4e-4
# Windows are Gaussians, one sigma of a peak apart. This is their own sigma, in that unit.
_WINDOW = 0.8
# A window's counts vary by at most this share of what plain counts would.
_VARIANCE = 0.8
# In windows from the peak: the start of a flank, the end of its near part, and its end.
_FLANK = (4, 7, 24)
# The windows between the knots of the fit's continuum.
_KNOT_SPACING = 12
# The standard errors by which a peak must stand out in the detector's fit, and from each flank.
_IN_FIT, _OVER_FLANKS = 4.0, 4.5
# What a window may be off by without any diffraction, as shares of its counts, of their slope (a
# wrong calibration) and of their curvature (a wrong resolution).
_LEVEL_ERROR, _SLOPE_ERROR, _CURVATURE_ERROR = 0.03, 0.16, 0.08
# Detectors differ by no more than this factor at a peak's skirts. More is a crystal all over a map.
_MOST_USUAL = 1.5
# The least share of a peak that the model's lines must leave over.
_UNEXPLAINED = 0.6
# A peak right on a line is tried if it raises the detector's share by this factor.
_TALL = 2.0
# Below this many standard errors, a line counts as not seen.
_FAINT = 2.5
# A peak whose group's other lines would be hidden needs these counts, and these keV, below which
# a shadow may take a line from a detector altogether.
_LEAST_COUNTS, _LEAST_KEV = 100, 3.0
_MOST_SAMPLED = 256
# The windows that are summed in one product, and that are held at a time on a CPU and a GPU.
_BAND, _CPU_BATCH, _GPU_BATCH = 16, 2**17, 2**21


class Diffraction:
    """Finds diffraction peaks by comparing detectors. Each argument has an entry for each.

    Parameters
    ----------
    responses
        (channel of the range, component): the signed fit's counts for one count in a channel.
    sample
        (pixel, channel): the counts of some pixels of the scan.
    moves
        (pixel, 2): the sample's drift. The model's channel c lies at offset + gain * c.
    """

    def __init__(
        self,
        templates: Sequence[Template],
        responses: Sequence[np.ndarray],
        sample: Sequence[np.ndarray],
        moves: Sequence[np.ndarray],
    ) -> None:
        self.edges = [template.edges() for template in templates]
        self.firsts = [template.channels[0] for template in templates]
        self.ends = max(e[0] for e in self.edges), min(e[-1] for e in self.edges)
        noises = np.array([_noise(template) for template in templates])
        centres = [self.ends[0]]
        while centres[-1] < self.ends[1]:
            centres.append(centres[-1] + np.sqrt(noises.max() + _FANO * max(centres[-1], 0)))
        self.centres = np.array(centres)
        variances = noises[:, None] + _FANO * np.maximum(self.centres, 0)
        # A sharper detector gets wider windows, so that a peak looks the same in all.
        self.widths = np.sqrt((1 + _WINDOW**2) * variances.max(axis=0) - variances)

        step = len(sample[0]) // _MOST_SAMPLED + 1
        counts = np.zeros((len(sample), len(sample[0][::step]) or 1, len(centres)), np.float32)
        for k, (spectra, drift) in enumerate(zip(sample, moves, strict=True)):
            for move in np.unique(drift[::step], axis=0):
                alike = np.flatnonzero((drift[::step] == move).all(axis=1))
                bands = self._bands(np, k, move, spectra.shape[1])
                counts[k, alike] = _in_windows(np, spectra[::step][alike], bands)
        self.usual = _usual_excess(counts)
        totals = counts.sum(axis=(1, 2), dtype=np.float64) + 1
        self.shares = totals / (totals.sum() - totals + 1)

        filters, loose_filters, effects, squares = [], [], [], []
        for k, (template, response) in enumerate(zip(templates, responses, strict=True)):
            windows = self._windows(np, k, self.edges[k], slice(None))
            energies = (self.edges[k][1:] + self.edges[k][:-1])[:, None] / 2
            peaks = np.exp(-0.5 * (energies - self.centres) ** 2 / variances[k])
            # Each peak puts one count in its own window.
            peaks /= (peaks * windows).sum(axis=0)
            mean = counts[k].mean(axis=0, dtype=np.float64)
            lines, slopes = windows.T @ template.peaks, peaks * (energies - self.centres)
            filters.append(_filters(lines, windows.T @ peaks, mean))
            loose_filters.append(_filters(lines, windows.T @ peaks, mean, windows.T @ slopes))
            effects.append(peaks.T @ response)
            squares.append((windows / windows.sum(axis=1, keepdims=True)).T @ response**2)
            squares[-1] /= windows.sum(axis=0)[:, None]
        self.filters, self.loose_filters, self.effects, self.squares = (
            np.array(each, np.float32) for each in (filters, loose_filters, effects, squares)
        )

    def disturbed(
        self, xp: Any, spectra: Sequence[Array], moves: Sequence[tuple[float, float]]
    ) -> tuple[Array, Array]:
        """Find the components to take from other detectors, and the pixels with a peak.

        The first is (detector, component, pixel): peaks move these by more than their error, and
        far more than in the least disturbed detector that has counts, which is always spared.
        """
        detectors, pixels = len(spectra), len(spectra[0])
        bands = [self._bands(xp, k, moves[k], spectra[k].shape[1]) for k in range(detectors)]
        filters, effects, squares = map(xp.asarray, (self.filters, self.effects, self.squares))
        disturbed = xp.zeros((detectors, effects.shape[2], pixels), bool)
        flagged = xp.zeros(pixels, bool)
        step = ceil_div(_CPU_BATCH if xp is np else _GPU_BATCH, self.usual.size)
        for start in range(0, pixels, step):
            parts = [s[start : start + step] for s in spectra]
            counts = xp.stack([_in_windows(xp, *pair) for pair in zip(parts, bands, strict=True)])
            heights = counts @ filters
            peaks = self._over_flanks(xp, counts, _are_lone(xp, heights, counts, filters))
            if len(tall := xp.flatnonzero(_stand_out(xp, counts, _TALL).any(axis=(0, 2)))):
                on_lines = self._on_lines(xp, counts[:, tall])
                for each in (peaks, heights):
                    each[:, tall] = xp.where(on_lines > 0, on_lines, each[:, tall])
            found = xp.flatnonzero(_unexplained(peaks, heights).any(axis=(0, 2)))
            if not len(found):
                continue
            # A crystal gives many peaks, so in its pixels less evidence will do.
            counts, heights, peaks = counts[:, found], heights[:, found], peaks[:, found]
            peaks = self._over_flanks(xp, counts, (peaks > 0) | _stand_out(xp, counts))
            noise = xp.sqrt((counts + (_LEVEL_ERROR * counts) ** 2) @ squares + 1)
            moved = xp.abs(_unexplained(peaks, heights) @ effects) / noise
            # Even a peak that may be an element must not be copied to the other detectors.
            doubt = xp.maximum(xp.abs(peaks @ effects) / noise, moved)
            least = xp.where(counts.any(axis=2, keepdims=True), doubt, xp.inf).min(axis=0)
            replaced = moved > 1 + 2 * least
            disturbed[:, :, start + found] = replaced.transpose(0, 2, 1)
            flagged[start + found] = True
        return disturbed, flagged

    def _on_lines(self, xp: Any, counts: Array) -> Array:
        """The tall peaks that may have a line's place and shape, but lack its group's other lines.

        Where those would be hidden, as Mn Kb is by iron, the other detectors must have no peak.
        """
        peaks = self._over_flanks(xp, counts, _stand_out(xp, counts, _TALL))
        filters = xp.asarray(self.loose_filters)
        heights, sigmas = counts @ filters, _sigmas(xp, counts, filters)
        lacking = (heights > _IN_FIT * sigmas) & (heights > _UNEXPLAINED * peaks)
        near, others = _FLANK[0], counts.sum(axis=0) - counts
        beside = xp.minimum(xp.roll(others, near, axis=2), xp.roll(others, -near, axis=2))
        unseen = others - beside < _FAINT * xp.sqrt(xp.abs(others + beside))
        hidden = (peaks - heights < _FAINT * sigmas) & (peaks > _LEAST_COUNTS)
        hidden &= xp.asarray(self.centres > _LEAST_KEV)
        # The share also rises in the dip between two lines that only another detector has.
        return peaks * (lacking | (hidden & unseen)) * (counts > _TALL * (counts - peaks))

    def _over_flanks(self, xp: Any, counts: Array, where: Array) -> Array:
        """The counts beyond the flanks' share, at each top of a peak among the windows `where`."""
        peaks, top = xp.zeros_like(counts), xp.nonzero(where)
        if not len(top[0]):
            return peaks
        detector, pixel, window = (index[:, None] for index in top)
        near, middle, far = _FLANK
        offsets, last = xp.arange(-far, far + 1), len(self.centres) - 1
        # Beyond the ends of the range, one flank stands for the other.
        inside = (window + offsets >= 0) & (window + offsets <= last)
        around = (window + xp.where(inside, offsets, -offsets)).clip(0, last)
        own = counts[detector, pixel, around].astype(np.float64)
        error, rest = _errors(xp, own), xp.maximum(counts.sum(axis=0)[pixel, around] - own, 0)
        least, beside = xp.maximum(own - error, 0)[:, far], rest[:, far]
        most = (own + error) * xp.asarray(self.usual)[detector, window]
        # Medians, since the flanks may hold the lines of a particle that only one detector sees.
        ratio, highest = xp.sort((xp.stack([own, most]) + 1) / (rest + 1), axis=2)[..., far]
        excess = (own - ratio[:, None] * rest)[:, far - 1 : far + 2]
        found = (least > highest * beside) & (excess.argmax(axis=1) == 1)

        share, energies = xp.asarray(self.shares)[top[0]], xp.asarray(self.centres.clip(1))[around]
        # A window overlaps its neighbours, so that their sum holds each count twice.
        both = xp.stack([most, rest]) / (2 * _VARIANCE)
        for way in (-1, 1):
            side = both[..., far::way]
            close, distant = side[..., near:middle].sum(axis=2), side[..., middle:].sum(axis=2)
            # The flank of a tall peak is widened until its noise no longer hides it.
            lacking = (least + beside - close.sum(axis=0)) / (distant.sum(axis=0) + 1e-9)
            mine, theirs = close + distant * lacking.clip(0, 1)
            # A shadow's depth goes as energy to the power of -3, so it rises to a tooth at an edge.
            power = (energies[:, far + way * middle] / energies[:, far]) ** 3
            mine = mine * xp.maximum(((mine + 1) / (theirs + 1) / share) ** (power - 1), 1)
            deviance = _deviance(xp, least / _VARIANCE, beside / _VARIANCE, mine, theirs)
            found &= (least * theirs > beside * mine) & (deviance > _OVER_FLANKS**2)
        # At the lowest energies shadows are too steep to go by one flank.
        peaks[top] = excess[:, 1] * (found & (top[2] >= middle))
        return peaks

    def _windows(self, xp: Any, k: int, edges: np.ndarray, which: slice) -> Array:
        """The (channel, window) weights of detector k's channels, which have these `edges`."""
        inside = np.diff(edges.clip(*self.ends)) / np.diff(edges)
        energies = (edges[1:] + edges[:-1]) / 2
        heights = self.widths[:, which].min(axis=0) / self.widths[k, which]
        distances = (energies[:, None] - self.centres[which]) / self.widths[k, which]
        weights = np.exp(-0.5 * distances**2) * (np.abs(distances) < 4) * inside[:, None] * heights
        return xp.asarray(weights, np.float32)

    def _bands(
        self, xp: Any, k: int, move: Sequence[float], depth: int
    ) -> list[tuple[slice, Array]]:
        """For each run of windows, the channels of a drifted spectrum in it and their weights."""
        places = (np.arange(depth + 1) - 0.5 - move[0]) / move[1] + 0.5 - self.firsts[k]
        own = self.edges[k]
        beyond = np.concatenate([[2 * own[0] - own[1]], own, [2 * own[-1] - own[-2]]])
        edges = np.interp(places, np.arange(-1, len(own) + 1), beyond)
        bands = []
        for first in range(0, len(self.centres), _BAND):
            which = slice(first, first + _BAND)
            reach = 4 * self.widths[k, which].max()
            ends = np.clip(self.centres[which][[0, -1]] + [-reach, reach], *self.ends)
            lo, hi = np.searchsorted(edges, ends).tolist()
            lo, hi = max(lo - 1, 0), min(hi, depth)
            bands.append((slice(lo, hi), self._windows(xp, k, edges[lo : hi + 1], which)))
        return bands


def _noise(template: Template) -> float:
    """The variance in keV² of a peak at no energy, from the tops of the narrower columns."""
    edges, peaks = template.edges(), template.peaks
    tops = peaks.argmax(axis=0).clip(1, len(peaks) - 2)
    logs = np.log(np.take_along_axis(peaks, tops + np.array([[-1], [0], [1]]), 0).clip(1e-30))
    variances = np.diff(edges)[tops] ** 2 / (-np.diff(logs, 2, axis=0)[0]).clip(1e-4)
    return max(float(np.quantile(variances - _FANO * edges[tops], 0.25, method="lower")), 1e-4)


def _in_windows(xp: Any, spectra: Array, bands: list[tuple[slice, Array]]) -> Array:
    """Sum spectra into (pixel, window). A pixel that holds anything but counts is empty."""
    with np.errstate(all="ignore"):
        counts = xp.hstack([spectra[:, at].astype(np.float32) @ weights for at, weights in bands])
        counts[~(xp.abs(counts).max(axis=1) < 1e15)] = 0
    return xp.maximum(counts, 0, out=counts)


def _errors(xp: Any, counts: Array) -> Array:
    """How far each window may be off for reasons other than noise."""
    rise = counts[..., 1:] - counts[..., :-1]
    errors = _LEVEL_ERROR * counts
    errors[..., 1:-1] += _SLOPE_ERROR / 2 * xp.abs(rise[..., 1:] + rise[..., :-1])
    errors[..., 1:-1] += _CURVATURE_ERROR * xp.abs(rise[..., 1:] - rise[..., :-1])
    return errors


def _filters(
    lines: np.ndarray, peaks: np.ndarray, mean: np.ndarray, slopes: np.ndarray | None = None
) -> np.ndarray:
    """The (window, peak) matrix that gives the height of each peak, fitted beside the `lines`.

    With their `slopes` the peaks may shift, so that their place does not tell them from a line.
    """
    scale = (mean + 0.01 * mean.mean() + 0.1 + _errors(np, mean) ** 2)[:, None] ** -0.5
    smooth = continuum.splines(len(mean), len(mean) // _KNOT_SPACING + 3)
    model, peaks = np.hstack([lines, smooth]) * scale, peaks * scale
    inverse = np.linalg.pinv(model, 1e-6)
    own = peaks - model @ (inverse @ peaks)
    if slopes is not None:
        shifts = slopes * scale - model @ (inverse @ (slopes * scale))
        own -= shifts * (shifts * own).sum(axis=0) / ((shifts**2).sum(axis=0) + 1e-30)
    return scale * own / ((own**2).sum(axis=0) + 1e-6 * (peaks**2).sum(axis=0))


def _usual_excess(counts: np.ndarray) -> np.ndarray:
    """The factor by which each (detector, window) share tops its flanks all over the scan."""
    others = counts.sum(axis=0) - counts
    near, far, _ = _FLANK
    padded = np.pad([counts, others], [(0, 0)] * 3 + [(far, far)])
    own, rest = np.lib.stride_tricks.sliding_window_view(padded, 2 * far + 1, axis=-1)
    sides = slice(1, far - near + 1), slice(far + near, -1)
    ratio = np.maximum(*((own[..., s].sum(-1) + 1) / (rest[..., s].sum(-1) + 1) for s in sides))
    excess = (counts + 1) / (ratio * others + 1)
    weights = others * counts.any(axis=2, keepdims=True) + 1e-9
    median = np.quantile(excess, 0.5, axis=1, weights=weights, method="inverted_cdf")
    return median.clip(1, _MOST_USUAL)


def _sigmas(xp: Any, counts: Array, filters: Array) -> Array:
    """The standard errors of `counts @ filters`."""
    noise = 2 * _VARIANCE * (counts + 0.5)
    # `_errors` are bounds, which count as two standard errors.
    return xp.sqrt((noise + (_errors(xp, counts) / 2) ** 2) @ filters**2)


def _are_lone(xp: Any, heights: Array, counts: Array, filters: Array) -> Array:
    """Whether each (detector, pixel, window) needs a peak that the other detectors lack."""
    sigmas = _sigmas(xp, counts, filters)
    # A misfit is no evidence if the other detectors have half as much of it for their counts.
    sure = heights - sigmas
    alone = heights * (counts.sum(axis=0) - counts) > 2 * (sure.sum(axis=0) - sure) * counts
    return (heights > _IN_FIT * sigmas) & alone


def _unexplained(peaks: Array, heights: Array) -> Array:
    """The peaks that the fit cannot take for a line whose group absorption has changed."""
    return peaks * (heights > _UNEXPLAINED * peaks)


def _stand_out(xp: Any, counts: Array, factor: float = 1.0) -> Array:
    """Whether the share of each (detector, pixel, window) is over `factor` times its flanks'."""
    near, others = _FLANK[0], counts.sum(axis=0) - counts
    ratios = (counts + 1) / (others + 1)
    beside = xp.maximum(xp.roll(ratios, near, axis=2), xp.roll(ratios, -near, axis=2))
    return counts - factor * beside * others > _IN_FIT * xp.sqrt(counts)


def _deviance(xp: Any, a: Array, b: Array, c: Array, d: Array) -> Array:
    """The binomial deviance of the counts a : b and c : d from one ratio."""
    cells, margins = (a, b, c, d, a + b + c + d), (a + b, c + d, a + c, b + d)
    own, common = (sum(n * xp.log(n + 1e-30) for n in part) for part in (cells, margins))
    return 2 * (own - common)
