"""Fit spectra by non-negative Poisson maximum likelihood."""

import numpy as np

from xrfmap.kernels.cpu._arrays import Matrix, aligned, in_vectors, padded, uniform
from xrfmap.kernels.cpu._banded import information, predict
from xrfmap.kernels.cpu._likelihood import Vectors, maximise
from xrfmap.kernels.cpu._pivoting import new_tableau, sweep
from xrfmap.kernels.cpu._sparse import Workspace, new_workspace
from xrfmap.kernels.cpu._vectors import (
    LANES,
    compiled,
    double,
    if_less,
    internal,
    item,
    lane_max,
    lane_sum,
    load,
    single,
    store,
)
from xrfmap.kernels.problems import POISSON, PoissonProblem

# Spectra become float32 this many at a time, so that only the copy is compiled for each dtype.
_TILE_PIXELS = 128


def fit(
    problem: PoissonProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    size, channels = problem.columns.values.shape
    sizes = (channels, problem.coarse.bin, problem.binned.values.shape[1], problem.lines)
    matrices = [in_vectors(each) for each in (problem.columns, problem.coarse, problem.binned)]
    # The last of the wide bins, too, must find channels to add up.
    by_channel = tuple(aligned(4, matrices[1][0].shape[1] * problem.coarse.bin))
    by_column = tuple(aligned(5, padded(size), dtype=np.float64))
    workspaces, tableau = (
        (new_workspace(matrices[0]), new_workspace(matrices[1])),
        new_tableau(size),
    )
    source, kept = uniform(spectra, valid)
    tile, out = aligned(_TILE_PIXELS, padded(channels)), aligned(problem.rows, _TILE_PIXELS)
    maps, total = np.empty((problem.rows, len(spectra)), np.float32), np.zeros(channels)
    for start in range(0, len(spectra), _TILE_PIXELS):
        pixels = min(_TILE_PIXELS, len(spectra) - start)
        _copy_tile(source, kept, start, problem.channels[0], tile, total)
        _fit(tile, pixels, out, *sizes, *matrices, workspaces, by_channel, by_column, tableau)
        maps[:, start : start + pixels] = out[:, :pixels]
    maps[:, ~kept] = np.nan
    return maps, total


@compiled
def _copy_tile(
    spectra: np.ndarray, valid: np.ndarray, start: int, lo: int, tile: np.ndarray, total: np.ndarray
) -> None:
    """Fill `tile` with the pixels from `start` on, or 0 for invalid ones; add them to `total`."""
    for row in range(len(tile)):
        if start + row < len(spectra) and valid[start + row]:
            for channel in range(len(total)):
                value = spectra[start + row, np.uint64(lo + channel)]
                tile[row, channel] = value
                total[channel] += value
        else:
            for channel in range(len(total)):
                tile[row, channel] = 0


@internal
def _take_counts(tile: np.ndarray, pixel: int, bin: int, by_channel: Vectors) -> tuple[float, bool]:
    """Copy a pixel's values above 0 to `by_channel`, scaled to a sum of 1, and bin them.

    Returns their sum, and whether any value was negative.
    """
    counts, coarse_counts, _, _ = by_channel
    sums, below = double(0.0), single(0.0)
    for at in range(0, tile.shape[1], LANES):
        value = load(tile, pixel * tile.shape[1] + at)
        store(counts, at, if_less(0.0, value, value, 0.0))
        sums += load(counts, at)
        below = if_less(value, 0.0, 1.0, below)
    total = lane_sum(sums)
    for at in range(0, tile.shape[1], LANES):
        store(counts, at, load(counts, at) / total)
    bins = len(counts) // bin
    for at in range(0, bins, LANES):
        store(coarse_counts, at, 0.0)
    for offset in range(bin):
        for at in range(bins):
            coarse_counts[at] += item(counts, at * bin + offset)
    return total, lane_max(below) > 0


@compiled
def _fit(
    tile: np.ndarray,
    pixels: int,
    out: np.ndarray,
    channels: int,
    coarse_bin: int,
    bins: int,
    lines: int,
    matrix: Matrix,
    coarse: Matrix,
    binned: Matrix,
    workspaces: tuple[Workspace, Workspace],
    by_channel: Vectors,
    by_column: Vectors,
    tableau: np.ndarray,
) -> None:
    _, _, model, weights = by_channel
    x, scale = by_column[1], by_column[3]
    columns, width = matrix[0].shape
    for pixel in range(pixels):
        total, negative = _take_counts(tile, pixel, coarse_bin, by_channel)
        out[2 * lines + 3, pixel] = negative
        if total == 0:
            for row in range(2 * lines + 3):
                out[row, pixel] = 0
            continue
        converged = maximise(matrix, coarse, workspaces, total, by_channel, by_column, tableau)
        out[2 * lines + 2, pixel] = not converged

        # The variances are those of the Fisher matrix, with one count spread over the range so
        # that a line over an empty background is not known perfectly.
        unit = total if total > 1 else 1.0
        free = 0
        for column in range(columns):
            x[column] *= total / unit
            free += x[column] > 0
        predict(binned, x, 1 / (unit * bins), model)
        for at in range(0, bins, LANES):
            store(weights, at, 1.0 / load(model, at))
        information(binned, weights, model, tableau, scale)
        for column in range(columns - 1, -1, -1):
            if not tableau[column, column] > POISSON.ridge:
                tableau[column, column] = POISSON.ridge
            # The continuum's variances are not wanted, so its columns drop out once swept.
            sweep(tableau, column + 1 if column >= lines else lines, column, 1.0)
        for line in range(lines):
            out[line, pixel] = x[line] * unit
            out[lines + line, pixel] = -tableau[line, line] * scale[line] * scale[line] * unit

        # Pearson's statistic, with one count added to the denominator for empty channels.
        predict(matrix, x, 0.0, model)
        misfit = expected = single(0.0)
        for at in range(0, width, LANES):
            fitted = load(model, at) * unit
            residual, weight = load(tile, pixel * width + at) - fitted, 1.0 / (fitted + 1.0)
            misfit += residual * weight * residual
            expected += fitted * weight
        out[2 * lines, pixel] = lane_sum(misfit)
        out[2 * lines + 1, pixel] = lane_sum(expected) * (1 - free / channels)
