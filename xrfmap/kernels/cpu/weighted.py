"""Signed least squares with fixed weights.

Most columns are narrow, and four spectra at a time never leave the first cache, so this is faster
than BLAS; and it holds the GIL once for a whole block.
"""

import numpy as np

from xrfmap.kernels.cpu._tiles import (
    CACHE_LINE,
    Matrix,
    aligned,
    copy_tile,
    in_vectors,
    padded,
    uniform,
)
from xrfmap.kernels.cpu._vectors import (
    LANES,
    compiled,
    double,
    lane_sum,
    load,
    prefetch,
    single,
    store,
)
from xrfmap.kernels.problems import WeightedProblem

_TOGETHER = 4


def fit(
    problem: WeightedProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    (lo, hi), (rank, mixed) = problem.channels, problem.mixing.shape
    source, kept = uniform(spectra, valid)
    weights, mixing = aligned(padded(hi - lo)), aligned(rank, padded(mixed), dtype=np.float64)
    weights[: hi - lo], mixing[:, :mixed] = problem.weights, problem.mixing
    maps, total = np.empty((problem.rows, len(spectra)), np.float32), np.zeros(hi - lo)
    tile = aligned(_TOGETHER, len(weights))
    products = np.zeros((len(problem.sums.values), _TOGETHER))
    results = np.zeros((_TOGETHER, padded(mixed)))
    sums = in_vectors(problem.sums)
    _fit(source, kept, lo, weights, sums, mixing, tile, products, results, maps, total)
    maps[:, ~kept] = np.nan
    return maps, total


@compiled
def _fit(
    spectra: np.ndarray,
    valid: np.ndarray,
    lo: int,
    weights: np.ndarray,
    sums: Matrix,
    mixing: np.ndarray,
    tile: np.ndarray,
    products: np.ndarray,
    results: np.ndarray,
    maps: np.ndarray,
    total: np.ndarray,
) -> None:
    values, spans = sums
    width, (rank, mixed) = len(weights), mixing.shape
    lines = len(values) - rank - 1
    depth, per_line = spectra.shape[1], CACHE_LINE // spectra.itemsize
    fetches = width // (per_line * len(values)) + 1
    for first in range(0, len(spectra), _TOGETHER):
        copy_tile(spectra, valid, first, lo, tile, total)
        for column in range(len(values)):
            # The next spectra arrive from memory, a little with each column, while these are used.
            for ahead in range(first + _TOGETHER, first + 2 * _TOGETHER):
                for line in range(fetches):
                    prefetch(spectra, ahead * depth + lo + (column * fetches + line) * per_line)
            a = b = c = d = single(0.0)
            for at in range(spans[column, 0], spans[column, 1], LANES):
                factor = load(values, column * width + at)
                a += factor * load(tile, at)
                b += factor * load(tile, width + at)
                c += factor * load(tile, 2 * width + at)
                d += factor * load(tile, 3 * width + at)
            products[column, 0], products[column, 1] = lane_sum(a), lane_sum(b)
            products[column, 2], products[column, 3] = lane_sum(c), lane_sum(d)
        for at in range(0, mixed, LANES):
            e = f = g = h = double(0.0)
            for column in range(rank):
                share = load(mixing, column * mixed + at)
                e += share * products[column, 0]
                f += share * products[column, 1]
                g += share * products[column, 2]
                h += share * products[column, 3]
            store(results, at, e)
            store(results, mixed + at, f)
            store(results, 2 * mixed + at, g)
            store(results, 3 * mixed + at, h)

        for row in range(_TOGETHER):
            pixel = first + row
            if pixel == len(spectra):
                break
            # The residual's squared length is the spectrum's less that of its fitted part.
            squares = double(0.0)
            for at in range(0, width, LANES):
                counts = load(tile, row * width + at)
                squares += counts * load(weights, at) * counts
            misfit = lane_sum(squares)
            for direction in range(lines, lines + rank):
                misfit -= results[row, direction] * results[row, direction]
            for line in range(lines):
                maps[line, pixel] = results[row, line]
                maps[lines + line, pixel] = products[rank + line, row]
            maps[2 * lines, pixel] = misfit
            maps[2 * lines + 1, pixel] = products[rank + lines, row]
