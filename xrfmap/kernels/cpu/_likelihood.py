"""The Poisson solver: a few EM steps, then Newton steps that respect x >= 0.

With columns and counts that each sum to 1, it minimises sum(x) - sum(y log(A x)). Every Newton
step solves its non-negative quadratic problem exactly.
"""

import numpy as np

from xrfmap.kernels.cpu._banded import dot, information, predict
from xrfmap.kernels.cpu._pivoting import solve, start
from xrfmap.kernels.cpu._tiles import Matrix
from xrfmap.kernels.cpu._vectors import LANES, double, internal, lane_sum, load, single, store
from xrfmap.kernels.problems import POISSON

Vectors = tuple[np.ndarray, ...]


@internal
def _pose(
    tableau: np.ndarray, size: int, live: np.ndarray, by_column: Vectors, fresh: bool
) -> None:
    """Give the tableau the right-hand side of a Newton step from x.

    If it is not `fresh`, x is the solution of its last problem, and it is swept accordingly.
    """
    x, gradient, scale, solution, factors = by_column
    for row in range(size):
        amount, slope = x[live[row]] / scale[row], gradient[live[row]] * scale[row]
        free = not fresh and tableau[row, row] < 0
        tableau[size, row] = amount if free else -slope
        factors[row] = amount if fresh else slope * free
    stride = tableau.shape[1]
    for at in range(0, size, LANES):
        side = double(load(tableau, size * stride + at))
        for row in range(size):
            side += load(tableau, row * stride + at) * factors[row]
        store(tableau, size * stride + at, side)
    if fresh:
        start(tableau, size, solution)


@internal
def _advance(by_channel: Vectors, length: int, promise: float, growth: float) -> float:
    """Move the model towards the trial as far as pays, and return the share of the way.

    The slope along the way needs no logarithm, and shows when a step has gone too far.
    """
    counts, model, moved, _, trial = by_channel
    step = 1.0
    for attempt in range(POISSON.backtracks):
        if attempt:
            step *= 0.8 if attempt == 1 else 0.6
        pull = single(0.0)
        for at in range(0, length, LANES):
            old, new = load(model, at), load(trial, at)
            store(moved, at, old * (1 - step) + new * step)
            pull += load(counts, at) * (new - old) / load(moved, at)
        if growth - lane_sum(pull) < 0.5 * promise + POISSON.slope_noise:
            break
    for at in range(0, length, LANES):
        store(model, at, load(moved, at))
    return step


@internal
def maximise(
    matrix: Matrix,
    length: int,
    total: float,
    by_channel: Vectors,
    by_column: Vectors,
    live: np.ndarray,
    tableau: np.ndarray,
) -> bool:
    """Set `by_column[0]` to the optimum for `by_channel[0]`, and say whether it converged.

    `total` is the number of counts that the spectrum had before it was scaled.
    """
    counts, model, ratio, weights, trial = by_channel
    x, gradient, scale, solution, target = by_column
    columns = len(matrix[0])
    one_count = 1 / (total if total > POISSON.fewest_counts else POISSON.fewest_counts)
    for column in range(columns):
        x[column] = 1 / columns
    size, fresh, last_promise = 0, True, 0.0
    for iteration in range(POISSON.em_steps + POISSON.newton_steps):
        if iteration <= POISSON.em_steps:
            predict(matrix, x, POISSON.floor, length, model)
        for at in range(0, length, LANES):
            inverse = 1.0 / load(model, at)
            store(ratio, at, load(counts, at) * inverse)
            store(weights, at, load(ratio, at) * inverse)
        for column in range(columns):
            gradient[column] = 1 - dot(matrix, column, ratio, 0, length)
        if iteration < POISSON.em_steps:
            for column in range(columns):
                x[column] = x[column] * (1 - gradient[column]) + POISSON.floor
            continue

        # The last Hessian will not do if a column that it left out now wants to rise.
        left_out = 0
        for column in range(columns):
            left_out += gradient[column] < 0
        for row in range(size):
            left_out -= gradient[live[row]] < 0
        fresh |= left_out > 0
        if fresh:
            size = 0
            for column in range(columns):
                live[size] = column
                size += x[column] > 0 or gradient[column] < POISSON.resting
            information(matrix, weights, live, size, trial, tableau, scale)
        _pose(tableau, size, live, by_column, fresh)
        solve(tableau, size, solution)

        promise = growth = 0.0
        for column in range(columns):
            target[column] = 0
        for row in range(size):
            target[live[row]] = solution[row] * scale[row]
        for column in range(columns):
            promise += gradient[column] * (x[column] - target[column])
            growth += target[column] - x[column]
        converged = promise <= POISSON.tolerance * one_count + POISSON.resolution
        step = 1.0
        if not converged:
            predict(matrix, target, POISSON.floor, length, trial)
            step = _advance(by_channel, length, promise, growth)
        for column in range(columns):
            x[column] = x[column] * (1 - step) + target[column] * step
        if converged:
            return True
        near = POISSON.near * one_count if fresh else POISSON.progress * last_promise
        fresh, last_promise = step < 1 or promise > near, promise
    return False
