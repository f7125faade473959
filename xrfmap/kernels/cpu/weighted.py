"""Signed least squares with fixed weights, with one pixel in each vector lane.

It is a matrix product that skips the zeros of the narrow columns, and converts and sums the
spectra while they are in the L1 cache. That makes it faster than BLAS.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from xrfmap.grid import ceil_div, rounded_up
from xrfmap.kernels.cpu._arrays import CACHE_LINE, aligned, uniform
from xrfmap.kernels.cpu._lanes import into_lanes
from xrfmap.kernels.cpu._vectors import (
    LANES,
    WIDE,
    compiled,
    double,
    internal,
    item,
    load_wide,
    prefetch,
    store,
    wide,
)
from xrfmap.kernels.problems import WeightedProblem

# The channels that are converted at a time, and the columns that are multiplied with them at once.
_PANEL, _GROUP = 64, 6
_PANELS_AHEAD = 2


class _Packed(NamedTuple):
    """A problem in the order in which the kernel reads it.

    Attributes
    ----------
    starts
        The first group of each panel, and the number of all groups.
    members, factors
        (group, member) columns, and their (group, channel, member) values. A group that is short of
        members is filled up with a spare column.
    mixing
        (result, column), with an even number of results for the lines and for the directions.
    """

    weights: np.ndarray
    starts: np.ndarray
    members: np.ndarray
    factors: np.ndarray
    mixing: np.ndarray


_packed: WeakKeyDictionary[WeightedProblem, _Packed] = WeakKeyDictionary()


def fit(
    problem: WeightedProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    if (packed := _packed.get(problem)) is None:
        packed = _packed[problem] = _pack(problem)
    lo, hi = problem.channels
    source, kept = uniform(spectra, valid)
    maps = np.empty((problem.rows, rounded_up(len(spectra), WIDE)), np.float32)
    total = np.zeros(hi - lo)
    square, panel = aligned(LANES, LANES), aligned(_PANEL, WIDE)
    products = aligned(len(problem.sums.values) + 1, WIDE)
    precise = aligned(len(problem.mixing), WIDE, dtype=np.float64)
    _fit(source, kept, lo, *packed, square, panel, products, precise, maps, total)
    maps = maps[:, : len(spectra)]
    if valid is not None:
        maps[:, ~kept] = np.nan
    return maps, total


def _pack(problem: WeightedProblem) -> _Packed:
    size, channels = problem.sums.values.shape
    panels = ceil_div(channels, _PANEL)
    values = np.zeros((size + 1, panels, _PANEL), np.float32)
    values.reshape(size + 1, -1)[:size, :channels] = problem.sums.values
    used = values.any(axis=2).T
    groups = -(-used.sum(axis=1) // _GROUP)
    starts = np.concatenate([[0], np.cumsum(groups)])
    panel, column = np.nonzero(used)
    members = np.full((starts[-1], _GROUP), size)
    members.reshape(-1)[starts[panel] * _GROUP + np.cumsum(used, axis=1)[used] - 1] = column
    factors = values[members, np.repeat(np.arange(panels), groups)[:, None]].transpose(0, 2, 1)
    weights = np.pad(problem.weights, (0, -channels % _PANEL))
    parts = np.split(problem.mixing.T, [problem.lines])
    mixing = np.vstack([np.pad(part, ((0, len(part) % 2), (0, 0))) for part in parts])
    return _Packed(weights, starts, members, factors.copy(), mixing.copy())


@internal
def _add(products: np.ndarray, column: int, value: float) -> None:
    store(products, column * WIDE, load_wide(products, column * WIDE) + value)


@internal
def _prefetch_share(spectra: np.ndarray, start: int, share: int, shares: int) -> None:
    """Prefetch a share of the pixels of the panel at `start`.

    The hardware prefetcher cannot follow so many rows, and prefetching all at once would stall.
    """
    for pixel in range(share * WIDE // shares, (share + 1) * WIDE // shares):
        for at in range(_PANEL - 1, -1, -(CACHE_LINE // spectra.itemsize)):
            prefetch(spectra, start + pixel * spectra.shape[1] + at)


@compiled
def _fit(
    spectra: np.ndarray,
    valid: np.ndarray,
    lo: int,
    weights: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    factors: np.ndarray,
    mixing: np.ndarray,
    square: np.ndarray,
    panel: np.ndarray,
    products: np.ndarray,
    precise: np.ndarray,
    maps: np.ndarray,
    total: np.ndarray,
) -> None:
    rank, lines, stride = len(precise), len(maps) // 2 - 1, maps.shape[1]
    zero = wide(np.float32(0))
    for first in range(0, len(spectra), WIDE):
        for column in range(len(products)):
            store(products, column * WIDE, zero)
        squares = double(zero)
        for index in range(len(starts) - 1):
            for at in range(0, _PANEL, LANES):
                for lane in range(0, WIDE, LANES):
                    channel, place = index * _PANEL + at, at * WIDE + lane
                    into_lanes(
                        spectra, valid, first + lane, lo, channel, total, square, panel, place
                    )
            for at in range(0, _PANEL, LANES):
                part = zero
                for channel in range(at, at + LANES):
                    counts = load_wide(panel, channel * WIDE)
                    part += counts * item(weights, index * _PANEL + channel) * counts
                squares += part
            later, coming = divmod(index + _PANELS_AHEAD, len(starts) - 1)
            ahead = (first + later * WIDE) * spectra.shape[1] + lo + coming * _PANEL
            for group in range(starts[index], starts[index + 1]):
                _prefetch_share(
                    spectra, ahead, group - starts[index], starts[index + 1] - starts[index]
                )
                a = b = c = d = e = f = zero
                for channel in range(_PANEL):
                    counts, at = (
                        load_wide(panel, channel * WIDE),
                        (group * _PANEL + channel) * _GROUP,
                    )
                    a += counts * item(factors, at)
                    b += counts * item(factors, at + 1)
                    c += counts * item(factors, at + 2)
                    d += counts * item(factors, at + 3)
                    e += counts * item(factors, at + 4)
                    f += counts * item(factors, at + 5)
                _add(products, members[group, 0], a)
                _add(products, members[group, 1], b)
                _add(products, members[group, 2], c)
                _add(products, members[group, 3], d)
                _add(products, members[group, 4], e)
                _add(products, members[group, 5], f)

        for column in range(rank):
            store(precise, column * WIDE, load_wide(products, column * WIDE))
        for row in range(0, len(mixing), 2):
            g = h = double(zero)
            for column in range(rank):
                product = load_wide(precise, column * WIDE)
                g += product * item(mixing, row * rank + column)
                h += product * item(mixing, (row + 1) * rank + column)
            if row < lines:
                # A spare last row is overwritten with the first variance.
                store(maps, row * stride + first, g)
                store(maps, (row + 1) * stride + first, h)
            else:
                # The residual's squared length is the spectrum's less that of its fitted part.
                squares -= g * g + h * h
        for line in range(lines):
            store(maps, (lines + line) * stride + first, load_wide(products, (rank + line) * WIDE))
        store(maps, 2 * lines * stride + first, squares)
        store(maps, (2 * lines + 1) * stride + first, load_wide(products, (rank + lines) * WIDE))
