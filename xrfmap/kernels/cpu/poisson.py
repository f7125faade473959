"""Non-negative Poisson maximum likelihood.

Only the channels that hold counts enter the likelihood. They are packed together first, which
makes a sparse spectrum cheap.
"""

import numpy as np

from xrfmap.kernels.cpu._banded import information, predict
from xrfmap.kernels.cpu._likelihood import Vectors, maximise
from xrfmap.kernels.cpu._pivoting import new_tableau, sweep
from xrfmap.kernels.cpu._tiles import Matrix, aligned, fit_tiles, in_vectors, padded
from xrfmap.kernels.cpu._vectors import LANES, compiled, internal, lane_sum, load, single, store
from xrfmap.kernels.problems import POISSON, PoissonProblem


def fit(
    problem: PoissonProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    size, channels = problem.columns.values.shape
    sizes = (channels, problem.binned.values.shape[1], problem.lines)
    matrices = [
        in_vectors(columns) for columns in (problem.columns, problem.binned, problem.columns)
    ]
    by_channel = tuple(aligned(5, padded(channels) + LANES))
    by_column = tuple(aligned(5, padded(size), dtype=np.float64))
    places = tuple(np.zeros((3, max(padded(channels) + LANES, size)), np.uint32))
    tableau = new_tableau(size)

    def fit_tile(tile: np.ndarray, pixels: int, out: np.ndarray) -> None:
        _fit(tile, pixels, out, *sizes, *matrices, by_channel, by_column, places, tableau)

    return fit_tiles(fit_tile, problem.channels, problem.rows, spectra, valid)


@internal
def _pack(
    tile: np.ndarray,
    pixel: int,
    matrix: Matrix,
    packed: Matrix,
    counts: np.ndarray,
    places: Vectors,
) -> tuple[int, float, bool]:
    """Keep the channels above 0, scaled to a sum of 1: how many, their sum, if any was below."""
    (values, spans), (packed_values, packed_spans) = matrix, packed
    channel_at, packed_before, _ = places
    length, total, negative = 0, 0.0, False
    for channel in range(tile.shape[1]):
        packed_before[channel], channel_at[np.uint64(length)] = length, channel
        length += tile[pixel, channel] > 0
        negative |= tile[pixel, channel] < 0
    packed_before[tile.shape[1]] = length
    for at in range(length):
        counts[at] = tile[pixel, channel_at[at]]
        total += counts[at]
    store(counts, length, 0.0)
    for at in range(0, length, LANES):
        store(counts, at, load(counts, at) / total)
    for column in range(len(values)):
        start = packed_before[spans[column, 0]] // LANES * LANES
        stop = (packed_before[spans[column, 1]] + LANES - 1) // LANES * LANES
        packed_spans[column, 0], packed_spans[column, 1] = start, stop
        for place in range(np.uint64(start), np.uint64(stop)):
            packed_values[column, place] = values[column, channel_at[place]]
    return length, total, negative


@compiled
def _fit(
    tile: np.ndarray,
    pixels: int,
    out: np.ndarray,
    channels: int,
    bins: int,
    lines: int,
    matrix: Matrix,
    binned: Matrix,
    packed: Matrix,
    by_channel: Vectors,
    by_column: Vectors,
    places: Vectors,
    tableau: np.ndarray,
) -> None:
    counts, model, _, weights, spare = by_channel
    x, scale, live = by_column[0], by_column[2], places[2]
    columns, width = matrix[0].shape
    for pixel in range(pixels):
        length, total, negative = _pack(tile, pixel, matrix, packed, counts, places)
        out[2 * lines + 3, pixel] = negative
        if length == 0:
            for row in range(2 * lines + 3):
                out[row, pixel] = 0
            continue
        converged = maximise(packed, length, total, by_channel, by_column, live, tableau)
        out[2 * lines + 2, pixel] = not converged

        # The variances are those of the Fisher matrix, with one count spread over the range so
        # that a line over an empty background is not known perfectly.
        unit = total if total > 1 else 1.0
        free = 0
        for column in range(columns):
            x[column] *= total / unit
            free += x[column] > 0
            live[column] = column
        predict(binned, x, 1 / (unit * bins), bins, model)
        for at in range(0, bins, LANES):
            store(weights, at, 1.0 / load(model, at))
        information(binned, weights, live, columns, spare, tableau, scale)
        for column in range(columns - 1, -1, -1):
            if not tableau[column, column] > POISSON.ridge:
                tableau[column, column] = POISSON.ridge
            # The continuum's variances are not wanted, so its columns drop out once swept.
            sweep(tableau, column + 1 if column >= lines else lines, column, 1.0)
        for line in range(lines):
            out[line, pixel] = x[line] * unit
            out[lines + line, pixel] = -tableau[line, line] * scale[line] * scale[line] * unit

        # Pearson's statistic, with one count added below the line to tame empty channels.
        predict(matrix, x, 0.0, width, model)
        misfit = expected = single(0.0)
        for at in range(0, width, LANES):
            fitted = load(model, at) * unit
            residual, weight = load(tile, pixel * width + at) - fitted, 1.0 / (fitted + 1.0)
            misfit += residual * weight * residual
            expected += fitted * weight
        out[2 * lines, pixel] = lane_sum(misfit)
        out[2 * lines + 1, pixel] = lane_sum(expected) * (1 - free / channels)
