"""SNIP's background of sixteen spectra at once, one in each vector lane."""

from typing import NamedTuple

import numpy as np

from xrfmap.kernels.cpu._vectors import (
    LANES,
    Vector,
    double,
    exponent,
    if_less,
    internal,
    item,
    load,
    power_of_two,
    store,
)

# ln 2 in two parts, the first of which multiplies a small whole number without rounding.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23
_CHUNK = 32


class Passes(NamedTuple):
    """SNIP's passes over one buffer of vectors, arranged to stay in the L1 cache.

    Each pass writes its result just far enough below its input to overwrite nothing that it still
    needs, and follows the pass before it as closely as its own reach allows.

    Attributes
    ----------
    neighbours
        (pass, channel, 2): the offsets in the buffer of the two vectors to average.
    origins
        The offset of channel 0 before each pass, and after the last.
    lags
        The channels by which each pass trails the first.
    """

    neighbours: np.ndarray
    origins: np.ndarray
    lags: np.ndarray


def arranged(neighbours: np.ndarray) -> Passes:
    """Lay SNIP's passes out in one buffer, from each pass's neighbouring channels."""
    reach = neighbours.astype(np.int64) - np.arange(neighbours.shape[1])[:, None]
    below, above = -reach.min(axis=(1, 2), initial=0), reach.max(axis=(1, 2), initial=0)
    origins = (below.sum() - np.concatenate([[0], np.cumsum(below)])) * LANES
    offsets = origins[:-1, None, None] + neighbours.astype(np.int64) * LANES
    return Passes(offsets.astype(np.uint32), origins, np.cumsum(above))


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
def subtract_background(net: np.ndarray, passes: Passes, level: np.ndarray) -> Vector:
    """Take the background off `net` (channel, lane), and return its sum. `level` is scratch."""
    neighbours, origins, lags = passes
    channels = neighbours.shape[1]
    first, last, end = origins[0], origins[-1], channels * LANES
    # The logarithms have a loop each: one long chain of dependent steps would stall the core.
    for front in range(0, channels + lags[-1], _CHUNK):
        start, stop = front * LANES, min((front + _CHUNK) * LANES, end)
        for at in range(start, stop, LANES):
            # `net` has a vector of zeros before its first channel and after its last.
            near = load(net, at) + load(net, at + LANES) + load(net, at + 2 * LANES)
            store(level, first + at, _log1p(near * (1 / 3)))
        for at in range(first + start, first + stop, LANES):
            store(level, at, _log1p(load(level, at)))
        for step in range(len(lags)):
            source, target, behind = origins[step], origins[step + 1], front - lags[step]
            for channel in range(max(behind, 0), min(behind + _CHUNK, channels)):
                pair = 2 * (step * channels + channel)
                left, right = item(neighbours, pair), item(neighbours, pair + 1)
                mean = (load(level, left) + load(level, right)) * 0.5
                here = load(level, source + channel * LANES)
                store(level, target + channel * LANES, if_less(mean, here, mean, here))
    total = double(0.0)
    for start in range(0, end, _CHUNK * LANES):
        stop = min(start + _CHUNK * LANES, end)
        for at in range(last + start, last + stop, LANES):
            store(level, at, _expm1(load(level, at)))
        for at in range(start, stop, LANES):
            background = _expm1(load(level, last + at))
            background = if_less(background, np.inf, background, 0.0)
            store(net, at + LANES, load(net, at + LANES) - background)
            total += background
    return total
