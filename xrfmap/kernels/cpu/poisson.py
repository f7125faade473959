"""Non-negative Poisson maximum likelihood: a few EM steps, then constrained Newton steps.

With columns that sum to 1, the function to minimise is sum(x) - sum(y log(A x)), in which only
the channels that hold counts appear. They are packed together first, which makes a sparse
spectrum cheap. Each Newton step solves a non-negative quadratic problem exactly.
"""

import numpy as np

from xrfmap.kernels.cpu._pivoting import solve, sweep
from xrfmap.kernels.cpu._tiles import aligned, fit_tiles, padded
from xrfmap.kernels.cpu._vectors import LANES, compiled, internal, lane_sum, load, single, store
from xrfmap.kernels.problems import POISSON, Columns, PoissonProblem

_EM_STEPS, _NEWTON_STEPS, _BACKTRACKS = (
    int(POISSON[name]) for name in ("EM_STEPS", "NEWTON_STEPS", "BACKTRACKS")
)
_TOLERANCE, _RESOLUTION, _FEWEST_COUNTS, _FLOOR, _RIDGE, _RESTING = (
    POISSON[name]
    for name in ("TOLERANCE", "RESOLUTION", "FEWEST_COUNTS", "FLOOR", "RIDGE", "RESTING")
)

# Values (column, channel) with rows of whole vectors, and each column's span in whole vectors.
Matrix = tuple[np.ndarray, np.ndarray]


def fit(
    problem: PoissonProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    size, channels = problem.columns.values.shape
    matrices = (_in_vectors(problem.columns), _in_vectors(problem.binned))
    packed = _in_vectors(problem.columns)
    by_channel = tuple(aligned(5, padded(channels) + LANES))
    by_column = tuple(np.zeros((4, size)))
    places = tuple(np.zeros((3, max(padded(channels) + LANES, size)), np.uint32))
    tableau = aligned(size + 1, padded(size), dtype=np.float64)
    sizes = (channels, problem.binned.values.shape[1], problem.lines)

    def fit_tile(tile: np.ndarray, pixels: int, out: np.ndarray) -> None:
        _fit(tile, pixels, out, *sizes, *matrices, packed, by_channel, by_column, places, tableau)

    return fit_tiles(fit_tile, problem.channels, problem.rows, spectra, valid)


def _in_vectors(columns: Columns) -> Matrix:
    size, channels = columns.values.shape
    values = aligned(size, padded(channels))
    values[:, :channels] = columns.values
    return values, (columns.spans.astype(np.int64) + np.array([0, LANES - 1])) // LANES * LANES


@internal
def _predict(matrix: Matrix, x: np.ndarray, floor: float, length: int, model: np.ndarray) -> None:
    values, spans = matrix
    for at in range(0, length, LANES):
        store(model, at, floor)
    for column in range(len(values)):
        amount, row = x[column], column * values.shape[1]
        if amount > 0:
            for at in range(spans[column, 0], spans[column, 1], LANES):
                store(model, at, load(model, at) + load(values, row + at) * amount)


@internal
def _dot(values: np.ndarray, column: int, other: np.ndarray, start: int, stop: int) -> float:
    total = single(0.0)
    for at in range(start, stop, LANES):
        total += load(values, column * values.shape[1] + at) * load(other, at)
    return lane_sum(total)


@internal
def _information(
    matrix: Matrix,
    weights: np.ndarray,
    live: np.ndarray,
    size: int,
    weighted: np.ndarray,
    tableau: np.ndarray,
    scale: np.ndarray,
) -> None:
    """Fill the tableau with A'WA of the `live` columns, times `scale` on both sides."""
    values, spans = matrix
    for row in range(size):
        column = live[row]
        start, stop = spans[column, 0], spans[column, 1]
        for at in range(start, stop, LANES):
            store(weighted, at, load(values, column * values.shape[1] + at) * load(weights, at))
        scale[row] = 1 / np.sqrt(_dot(values, column, weighted, start, stop) + 1e-6)
        for earlier in range(row):
            other = live[earlier]
            first = start if start > spans[other, 0] else spans[other, 0]
            last = stop if stop < spans[other, 1] else spans[other, 1]
            product = _dot(values, other, weighted, first, last) * scale[row] * scale[earlier]
            tableau[row, earlier] = tableau[earlier, row] = product
        tableau[row, row] = 1 + _RIDGE
    # What earlier sweeps left beyond `size` must not shrink into slow denormal numbers.
    for row in range(size + 1):
        for column in range(size, (size + LANES - 1) // LANES * LANES):
            tableau[row, column] = 0


@internal
def _maximise(
    matrix: Matrix,
    length: int,
    tolerance: float,
    by_channel: tuple[np.ndarray, ...],
    by_column: tuple[np.ndarray, ...],
    live: np.ndarray,
    tableau: np.ndarray,
) -> bool:
    """Set `by_column[0]` to the optimum for the counts in `by_channel[0]`; say if it converged."""
    values, spans = matrix
    counts, model, ratio, weights, trial = by_channel
    x, gradient, scale, solution = by_column
    columns = len(values)
    for column in range(columns):
        x[column] = 1 / columns
    for iteration in range(_EM_STEPS + _NEWTON_STEPS):
        if iteration <= _EM_STEPS:
            _predict(matrix, x, _FLOOR, length, model)
        for at in range(0, length, LANES):
            inverse = 1.0 / load(model, at)
            store(ratio, at, load(counts, at) * inverse)
            store(weights, at, load(ratio, at) * inverse)
        size = 0
        for column in range(columns):
            gradient[column] = 1 - _dot(values, column, ratio, spans[column, 0], spans[column, 1])
            if iteration < _EM_STEPS:
                x[column] = x[column] * (1 - gradient[column]) + _FLOOR
            elif x[column] > 0 or gradient[column] < _RESTING:
                live[size] = column
                size += 1
        if iteration < _EM_STEPS:
            continue

        _information(matrix, weights, live, size, trial, tableau, scale)
        for row in range(size):
            solution[row] = x[live[row]] / scale[row]
        for row in range(size):
            side = -gradient[live[row]] * scale[row]
            for other in range(size):
                side += tableau[row, other] * solution[other]
            tableau[size, row] = side
        solve(tableau, size, solution)

        # `gradient` becomes the target of the step.
        promise = growth = 0.0
        for row in range(size):
            solution[row] *= scale[row]
            promise += gradient[live[row]] * (x[live[row]] - solution[row])
            growth += solution[row] - x[live[row]]
        for column in range(columns):
            gradient[column] = 0
        for row in range(size):
            gradient[live[row]] = solution[row]
        step = 1.0
        if promise > tolerance:
            _predict(matrix, gradient, _FLOOR, length, trial)
            # The slope along the step needs no logarithm, and shows when it has gone too far.
            for _ in range(_BACKTRACKS):
                pull = single(0.0)
                for at in range(0, length, LANES):
                    old, new = load(model, at), load(trial, at)
                    store(ratio, at, old * (1 - step) + new * step)
                    pull += load(counts, at) * (new - old) / load(ratio, at)
                if growth - lane_sum(pull) < 0.5 * promise + 1e-6 * np.sqrt(promise):
                    break
                step *= 0.8 if step == 1 else 0.6
            for at in range(0, length, LANES):
                store(model, at, load(ratio, at))
        for column in range(columns):
            x[column] = x[column] * (1 - step) + gradient[column] * step
        if promise <= tolerance:
            return True
    return False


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
    by_channel: tuple[np.ndarray, ...],
    by_column: tuple[np.ndarray, ...],
    places: tuple[np.ndarray, ...],
    tableau: np.ndarray,
) -> None:
    counts, model, _, weights, spare = by_channel
    x, _, scale, _ = by_column
    channel_at, packed_before, live = places
    columns, width = matrix[0].shape
    for pixel in range(pixels):
        length, total, negative = 0, 0.0, False
        for channel in range(width):
            packed_before[channel], channel_at[length] = length, channel
            length += tile[pixel, np.uint32(channel)] > 0
            negative |= tile[pixel, np.uint32(channel)] < 0
        packed_before[width] = length
        for at in range(length):
            counts[at] = tile[pixel, channel_at[at]]
            total += counts[at]
        out[2 * lines + 3, pixel] = negative
        if length == 0:
            for row in range(2 * lines + 3):
                out[row, pixel] = 0
            continue
        store(counts, length, 0.0)
        for at in range(0, length, LANES):
            store(counts, at, load(counts, at) / total)
        for column in range(columns):
            start = packed_before[matrix[1][column, 0]] // LANES * LANES
            stop = (packed_before[matrix[1][column, 1]] + LANES - 1) // LANES * LANES
            packed[1][column, 0], packed[1][column, 1] = start, stop
            source, target = matrix[0][column], packed[0][column]
            for place in range(np.uint64(start), np.uint64(stop)):
                target[place] = source[channel_at[place]]

        tolerance = _TOLERANCE / (total if total > _FEWEST_COUNTS else _FEWEST_COUNTS) + _RESOLUTION
        converged = _maximise(packed, length, tolerance, by_channel, by_column, live, tableau)

        # The variances are those of the Fisher matrix, with one count spread over the range so
        # that a line over an empty background is not known perfectly.
        unit = total if total > 1 else 1.0
        free = 0
        for column in range(columns):
            x[column] *= total / unit
            free += x[column] > 0
            live[column] = column
        _predict(binned, x, 1 / (unit * bins), bins, model)
        for at in range(0, bins, LANES):
            store(weights, at, 1.0 / load(model, at))
        _information(binned, weights, live, columns, spare, tableau, scale)
        for column in range(columns):
            if not tableau[column, column] > _RIDGE:
                tableau[column, column] = _RIDGE
            sweep(tableau, columns, column, 1.0)
        for line in range(lines):
            out[line, pixel] = x[line] * unit
            out[lines + line, pixel] = -tableau[line, line] * scale[line] ** 2 * unit

        # Pearson's statistic, with one count added below the line to tame empty channels.
        _predict(matrix, x, 0.0, width, model)
        misfit = expected = single(0.0)
        for at in range(0, width, LANES):
            fitted = load(model, at) * unit
            residual, weight = load(tile, pixel * width + at) - fitted, 1.0 / (fitted + 1.0)
            misfit += residual * weight * residual
            expected += fitted * weight
        out[2 * lines, pixel] = lane_sum(misfit)
        out[2 * lines + 1, pixel] = lane_sum(expected) * (1 - free / channels)
        out[2 * lines + 2, pixel] = not converged
