"""Products with a matrix whose columns are 0 outside a span."""

import numpy as np

from xrfmap.kernels.cpu._arrays import Matrix
from xrfmap.kernels.cpu._vectors import LANES, internal, item, lane_sum, load, single, store
from xrfmap.kernels.problems import POISSON


@internal
def predict(matrix: Matrix, x: np.ndarray, floor: float, model: np.ndarray) -> None:
    """Set `model` to floor + A x."""
    values, spans = matrix
    for at in range(0, values.shape[1], LANES):
        store(model, at, floor)
    for column in range(len(values)):
        amount, row = x[column], column * values.shape[1]
        if amount > 0:
            for at in range(spans[column, 0], spans[column, 1], LANES):
                store(model, at, load(model, at) + load(values, row + at) * amount)


@internal
def dot(matrix: Matrix, column: int, other: np.ndarray, start: int, stop: int) -> float:
    """A column's product with `other`, which need only be set from `start` to `stop`."""
    values, spans = matrix
    first, last = item(spans, 2 * column), item(spans, 2 * column + 1)
    total = single(0.0)
    for at in range(first if first > start else start, last if last < stop else stop, LANES):
        total += load(values, column * values.shape[1] + at) * load(other, at)
    return lane_sum(total)


@internal
def information(
    matrix: Matrix,
    weights: np.ndarray,
    weighted: np.ndarray,
    tableau: np.ndarray,
    scale: np.ndarray,
) -> None:
    """Fill a tableau with A'WA, scaled to a unit diagonal, and `scale` with the factors."""
    values, spans = matrix
    for at in range(0, (len(values) + 1) * tableau.shape[1], LANES):
        store(tableau, at, 0.0)
    for row in range(len(values)):
        start, stop = spans[row, 0], spans[row, 1]
        for at in range(start, stop, LANES):
            store(weighted, at, load(values, row * values.shape[1] + at) * load(weights, at))
        own = scale[row] = 1 / np.sqrt(dot(matrix, row, weighted, start, stop) + 1e-6)
        for earlier in range(row):
            if item(spans, 2 * earlier) < stop and item(spans, 2 * earlier + 1) > start:
                product = dot(matrix, earlier, weighted, start, stop)
                tableau[row, earlier] = tableau[earlier, row] = product * own * scale[earlier]
        tableau[row, row] = 1 + POISSON.ridge
