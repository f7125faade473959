"""The Poisson solver: EM steps on wide bins, then Newton steps that respect x >= 0.

With columns and counts that each sum to 1, it minimises sum(x) - sum(y log(A x)). Every Newton
step solves its non-negative quadratic problem exactly. The gradient is always that of the single
channels, so the bins do not move the optimum.
"""

import numpy as np

from xrfmap.kernels.cpu._arrays import Matrix
from xrfmap.kernels.cpu._banded import dot, information, predict
from xrfmap.kernels.cpu._pivoting import solve, start, sweep
from xrfmap.kernels.cpu._sparse import Workspace, without_empty
from xrfmap.kernels.cpu._vectors import LANES, double, internal, load, store
from xrfmap.kernels.problems import POISSON

Vectors = tuple[np.ndarray, ...]


@internal
def _ratios(
    matrix: Matrix, x: np.ndarray, counts: np.ndarray, ratio: np.ndarray, weights: np.ndarray
) -> None:
    """Set `ratio` to counts / model, and the Hessian's `weights` to counts / model**2."""
    predict(matrix, x, POISSON.floor, ratio)
    for at in range(0, matrix[0].shape[1], LANES):
        inverse = 1.0 / load(ratio, at)
        store(ratio, at, load(counts, at) * inverse)
        store(weights, at, load(ratio, at) * inverse)


@internal
def _em_steps(coarse: Matrix, by_channel: Vectors, x: np.ndarray, factors: np.ndarray) -> None:
    """Set `x` near the optimum, by EM steps with momentum."""
    _, counts, ratio, weights = by_channel
    size, bins = coarse[0].shape
    for column in range(size):
        x[column] = 1 / size
    for step in range(POISSON.em_steps):
        _ratios(coarse, x, counts, ratio, weights)
        for column in range(size):
            last = factors[column] if step >= POISSON.plain_steps else 1.0
            momentum = np.sqrt(last if last < POISSON.most_momentum else POISSON.most_momentum)
            factors[column] = dot(coarse, column, ratio, 0, bins) * momentum
            x[column] = x[column] * factors[column] + POISSON.floor


@internal
def _newton_target(tableau: np.ndarray, size: int, by_column: Vectors, fresh: bool) -> None:
    """Set the target to the end of a Newton step from x. A `fresh` tableau is not yet swept."""
    x, _, gradient, scale, target = by_column
    stride = tableau.shape[1]
    if fresh:
        start(tableau, size, target)
        for column in range(size):
            fall = POISSON.staying * gradient[column] * scale[column] * scale[column]
            if x[column] > 0 and x[column] > fall and tableau[column, column] > POISSON.apart:
                sweep(tableau, size, column, 1.0)
    for column in range(size):
        amount, slope = x[column] / scale[column], gradient[column] * scale[column]
        free = tableau[column, column] < 0
        target[column] = amount if free else 0.0
        tableau[size, column] = amount if free else -slope
        tableau[size + 1, column] = slope if free else amount
    for at in range(0, size, LANES):
        side = double(load(tableau, size * stride + at))
        for row in range(size):
            side += load(tableau, row * stride + at) * tableau[size + 1, row]
        store(tableau, size * stride + at, side)
    solve(tableau, size, target)
    for column in range(size):
        target[column] *= scale[column]


@internal
def _slope(size: int, by_column: Vectors) -> float:
    """The objective's slope along the step from x to the target, by the latest gradient."""
    x, _, gradient, _, target = by_column
    total = 0.0
    for column in range(size):
        total += gradient[column] * (target[column] - x[column])
    return total


@internal
def maximise(
    matrix: Matrix,
    coarse: Matrix,
    workspaces: tuple[Workspace, Workspace],
    total: float,
    by_channel: Vectors,
    by_column: Vectors,
    tableau: np.ndarray,
) -> bool:
    """Set the trial to the optimum for the counts, and say whether it converged.

    `by_channel` starts with the counts and the same in the bins of `coarse`, which summed to
    `total` before they were scaled. Both may be overwritten. The trial is `by_column[1]`.
    """
    counts, coarse_counts, ratio, weights = by_channel
    x, trial, gradient, scale, target = by_column
    matrix = without_empty(matrix, counts, workspaces[0])
    coarse = without_empty(coarse, coarse_counts, workspaces[1])
    size, channels = matrix[0].shape
    one_count = 1 / (total if total > POISSON.fewest_counts else POISSON.fewest_counts)
    enough = POISSON.tolerance * one_count + POISSON.resolution
    _em_steps(coarse, by_channel, trial, gradient)
    fresh, promise = True, 0.0
    for turn in range(POISSON.newton_steps):
        # The gradient at the end of the last step shows whether that went too far.
        step = 1.0
        for attempt in range(1, POISSON.backtracks + 1):
            _ratios(matrix, trial, counts, ratio, weights)
            for column in range(size):
                gradient[column] = 1 - dot(matrix, column, ratio, 0, channels)
            if turn == 0 or attempt == POISSON.backtracks:
                break
            if _slope(size, by_column) < 0.5 * promise:
                break
            step, fresh = step * (0.8 if attempt == 1 else 0.6), True
            for column in range(size):
                trial[column] = x[column] * (1 - step) + target[column] * step
        for column in range(size):
            x[column] = trial[column]

        if turn == 0:
            _ratios(coarse, x, coarse_counts, ratio, weights)
        if fresh:
            information(matrix if turn else coarse, weights, ratio, tableau, scale)
        _newton_target(tableau, size, by_column, fresh)
        for column in range(size):
            trial[column] = target[column]
        near = POISSON.near * one_count if fresh else POISSON.progress * promise
        promise = -_slope(size, by_column)
        if not promise > enough:
            break
        fresh = promise > near or turn + 1 >= POISSON.thrifty_steps
    return promise <= enough
