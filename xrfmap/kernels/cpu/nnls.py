"""SNIP background and non-negative least squares, with one pixel in each vector lane."""

import numpy as np

from xrfmap.kernels.cpu._pivoting import new_tableau, solve, start
from xrfmap.kernels.cpu._tiles import aligned, fit_tiles, padded
from xrfmap.kernels.cpu._vectors import (
    LANES,
    Vector,
    compiled,
    double,
    exponent,
    if_less,
    internal,
    item,
    load,
    power_of_two,
    single,
    store,
)
from xrfmap.kernels.problems import NnlsProblem

# ln 2 in two parts, the first of which multiplies a small whole number without rounding.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23


def fit(
    problem: NnlsProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    columns = problem.columns
    size, channels = columns.values.shape
    net, clipped, spare = aligned(3, padded(channels) + 1, LANES)
    gram, tableau = new_tableau(size), new_tableau(size)
    gram[:size, :size] = problem.gram
    sides, x = aligned(size, LANES, dtype=np.float64), np.zeros(padded(size))
    arguments = (columns.values, columns.spans, problem.areas, problem.neighbours, gram)

    def fit_tile(tile: np.ndarray, pixels: int, out: np.ndarray) -> None:
        _fit(tile, pixels, out, *arguments, net, clipped, spare, tableau, sides, x)

    return fit_tiles(fit_tile, problem.channels, problem.rows, spectra, valid)


@internal
def _log1p(x: Vector) -> Vector:
    power = exponent((x + 1.0) * 2**0.5)
    # Near 0, x itself is the mantissa less 1, with the digits that x + 1 would lose.
    f = if_less(power * power, 0.5, x, (x + 1.0) * power_of_two(0.0 - power) - 1.0)
    s = f / (f + 2.0)
    z = s * s
    log = s * (2.0 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9)))))
    return if_less(-1.0, x, log + power * _LN2_LOW + power * _LN2_HIGH, np.nan)


@internal
def _expm1(x: Vector) -> Vector:
    x = if_less(x, -80.0, -80.0, x)
    power = (x * 1.4426950408889634 + _ROUNDER) - _ROUNDER
    r = x - power * _LN2_HIGH - power * _LN2_LOW
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    scale = power_of_two(power)
    return (r + r * r * series) * scale + (scale - 1.0)


@internal
def _subtract_background(
    net: np.ndarray, neighbours: np.ndarray, clipped: np.ndarray, spare: np.ndarray
) -> Vector:
    """Take SNIP's background off `net` (channel, lane), and return its sum."""
    end = neighbours.shape[1] * LANES
    # The logarithms have a loop each: one long chain of dependent steps would stall the core.
    before = single(0.0)
    for at in range(0, end, LANES):
        here = load(net, at)
        store(clipped, at, _log1p((before + here + load(net, at + LANES)) * (1 / 3)))
        before = here
    for at in range(0, end, LANES):
        store(clipped, at, _log1p(load(clipped, at)))
    for step in range(len(neighbours)):
        for channel in range(neighbours.shape[1]):
            pair = 2 * (step * neighbours.shape[1] + channel)
            left = load(clipped, item(neighbours, pair) * LANES)
            mean = (left + load(clipped, item(neighbours, pair + 1) * LANES)) * 0.5
            here = load(clipped, channel * LANES)
            store(spare, channel * LANES, if_less(mean, here, mean, here))
        clipped, spare = spare, clipped
    for at in range(0, end, LANES):
        store(clipped, at, _expm1(load(clipped, at)))
    total = double(0.0)
    for at in range(0, end, LANES):
        background = _expm1(load(clipped, at))
        background = if_less(background, np.inf, background, 0.0)
        store(net, at, load(net, at) - background)
        total += background
    return total


@internal
def _absolute_sum(values: np.ndarray, channels: int) -> Vector:
    total = double(0.0)
    for channel in range(channels):
        value = load(values, channel * LANES)
        total += if_less(value, 0.0, 0.0 - value, value)
    return total


@compiled
def _fit(
    tile: np.ndarray,
    pixels: int,
    out: np.ndarray,
    columns: np.ndarray,
    spans: np.ndarray,
    areas: np.ndarray,
    neighbours: np.ndarray,
    gram: np.ndarray,
    net: np.ndarray,
    clipped: np.ndarray,
    spare: np.ndarray,
    tableau: np.ndarray,
    sides: np.ndarray,
    x: np.ndarray,
) -> None:
    size, channels = columns.shape
    stride = out.shape[1]
    for first in range(0, pixels, LANES):
        for corner in range(0, channels, LANES):
            for lane in range(LANES):
                for offset in range(LANES):
                    net[corner + offset, lane] = tile[first + lane, corner + offset]
        background = double(0.0)
        if len(neighbours):
            background = _subtract_background(net, neighbours, clipped, spare)
        store(out, size * stride + first, background)
        store(out, (size + 2) * stride + first, _absolute_sum(net, channels))

        # In float64, as collinear columns would amplify the rounding of these sums.
        for column in range(size):
            side = double(0.0)
            for channel in range(spans[column, 0], spans[column, 1]):
                side += double(load(net, channel * LANES)) * item(
                    columns, column * channels + channel
                )
            store(sides, column * LANES, side)
        for lane in range(LANES):
            for at in range(0, gram.size, LANES):
                store(tableau, at, load(gram, at))
            for column in range(size):
                tableau[size, column] = sides[column, lane]
            start(tableau, size, x)
            solve(tableau, size, x)
            for column in range(size):
                sides[column, lane] = x[column]

        for column in range(size):
            amount = single(load(sides, column * LANES))
            store(out, column * stride + first, amount * areas[column])
            for channel in range(spans[column, 0], spans[column, 1]):
                fitted = amount * item(columns, column * channels + channel)
                store(net, channel * LANES, load(net, channel * LANES) - fitted)
        store(out, (size + 1) * stride + first, _absolute_sum(net, channels))
