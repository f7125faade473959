"""SNIP background and non-negative least squares, with one pixel in each vector lane."""

from weakref import WeakKeyDictionary

import numpy as np

from xrfmap.kernels.cpu._arrays import aligned, padded, uniform
from xrfmap.kernels.cpu._lanes import into_lanes
from xrfmap.kernels.cpu._pivoting import FREE, new_tableau, solve, start, sweep
from xrfmap.kernels.cpu._snip import Passes, arranged, subtract_background
from xrfmap.kernels.cpu._vectors import (
    LANES,
    Vector,
    compiled,
    double,
    if_less,
    internal,
    item,
    load,
    single,
    store,
)
from xrfmap.kernels.problems import NnlsProblem

# A column with less of its squared length outside the columns before it does not start out free,
# since sweeping it in and out again would cost digits.
_DISTINCT = 1e-3
_PANEL = 128

_passes: WeakKeyDictionary[NnlsProblem, Passes] = WeakKeyDictionary()


def fit(
    problem: NnlsProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    if (passes := _passes.get(problem)) is None:
        passes = _passes[problem] = arranged(problem.neighbours)
    columns = problem.columns
    size, channels = columns.values.shape
    source, kept = uniform(spectra, valid)
    maps, total = np.empty((problem.rows, padded(len(spectra))), np.float32), np.zeros(channels)
    square, net = aligned(LANES, LANES), aligned(padded(channels) + 2, LANES)
    level = aligned(passes.origins[0] + channels * LANES)
    swept, tableau = new_tableau(size), new_tableau(size)
    swept[:size, :size] = problem.gram
    sides, amounts = aligned(2, size, LANES, dtype=np.float64)
    model = (columns.values, columns.spans, problem.areas, passes)
    scratch = (level, swept, tableau, sides, amounts, np.zeros(padded(size)))
    _fit(source, kept, problem.channels[0], square, net, model, scratch, maps, total)
    maps = maps[:, : len(spectra)]
    if valid is not None:
        maps[:, ~kept] = np.nan
    return maps, total


@compiled
def _fit(
    spectra: np.ndarray,
    valid: np.ndarray,
    lo: int,
    square: np.ndarray,
    net: np.ndarray,
    model: tuple,
    scratch: tuple,
    maps: np.ndarray,
    total: np.ndarray,
) -> None:
    """Fit the spectra, LANES at a time. Only this loop is compiled for each dtype."""
    for first in range(0, len(spectra), LANES):
        for at in range(0, len(total), LANES):
            into_lanes(spectra, valid, first, lo, at, total, square, net, (at + 1) * LANES)
        _fit_lanes(net, model, scratch, maps, first)


@internal
def _absolute_sum(net: np.ndarray, start: int, stop: int) -> Vector:
    total = double(0.0)
    for channel in range(start + 1, stop + 1):
        value = load(net, channel * LANES)
        total += if_less(value, 0.0, 0.0 - value, value)
    return total


@internal
def _solve(
    swept: np.ndarray, tableau: np.ndarray, sides: np.ndarray, amounts: np.ndarray, x: np.ndarray
) -> None:
    """Solve each lane's non-negative least squares into `amounts`.

    It starts from the unconstrained solution, from which most pixels need few pivots or none.
    """
    size, diagonal = len(sides), len(sides) + 2
    for column in range(size):
        amount = double(0.0) if swept[diagonal, column] < FREE else load(sides, column * LANES)
        for other in range(size):
            if swept[diagonal, other] < FREE:
                amount -= load(sides, other * LANES) * swept[column, other]
        store(amounts, column * LANES, amount)
    for lane in range(LANES):
        settled = True
        for column in range(size):
            settled &= (amounts[column, lane] >= 0) & (swept[diagonal, column] < FREE)
        if settled:
            continue
        for at in range(0, swept.size, LANES):
            store(tableau, at, load(swept, at))
        for column in range(size):
            tableau[size, column], x[column] = amounts[column, lane], 0
        solve(tableau, size, x)
        for column in range(size):
            amounts[column, lane] = x[column]


@compiled
def _fit_lanes(net: np.ndarray, model: tuple, scratch: tuple, maps: np.ndarray, first: int) -> None:
    columns, spans, areas, passes = model
    level, swept, tableau, sides, amounts, x = scratch
    size, channels = columns.shape
    stride = maps.shape[1]
    if first == 0:
        start(swept, size, x)
        for column in range(size):
            if swept[column, column] > _DISTINCT:
                sweep(swept, size, column, 1.0)
    background = double(0.0)
    if len(passes.lags):
        background = subtract_background(net, passes, level)
    store(maps, size * stride + first, background)

    # In float64, as collinear columns would amplify the rounding of these sums.
    magnitude = double(0.0)
    for column in range(size):
        store(sides, column * LANES, 0.0)
    for low in range(0, channels, _PANEL):
        high = min(low + _PANEL, channels)
        magnitude += _absolute_sum(net, low, high)
        for column in range(size):
            side = load(sides, column * LANES)
            for channel in range(max(spans[column, 0], low), min(spans[column, 1], high)):
                value = double(load(net, (channel + 1) * LANES))
                side += value * item(columns, column * channels + channel)
            store(sides, column * LANES, side)
    store(maps, (size + 2) * stride + first, magnitude)

    _solve(swept, tableau, sides, amounts, x)
    for column in range(size):
        store(maps, column * stride + first, single(load(amounts, column * LANES)) * areas[column])
    residual = double(0.0)
    for low in range(0, channels, _PANEL):
        high = min(low + _PANEL, channels)
        for column in range(size):
            amount = single(load(amounts, column * LANES))
            for channel in range(max(spans[column, 0], low), min(spans[column, 1], high)):
                at, fitted = (
                    (channel + 1) * LANES,
                    amount * item(columns, column * channels + channel),
                )
                store(net, at, load(net, at) - fitted)
        residual += _absolute_sum(net, low, high)
    store(maps, (size + 1) * stride + first, residual)
