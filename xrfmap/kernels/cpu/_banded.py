"""Products with a matrix whose columns are 0 outside a span."""

import numpy as np

from xrfmap.kernels.cpu._tiles import Matrix
from xrfmap.kernels.cpu._vectors import LANES, internal, item, lane_sum, load, single, store
from xrfmap.kernels.problems import POISSON


@internal
def predict(matrix: Matrix, x: np.ndarray, floor: float, length: int, model: np.ndarray) -> None:
    """Set the first `length` values of `model` to floor + A x."""
    values, spans = matrix
    for at in range(0, length, LANES):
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
    live: np.ndarray,
    size: int,
    weighted: np.ndarray,
    tableau: np.ndarray,
    scale: np.ndarray,
) -> None:
    """Fill a tableau with A'WA of the `live` columns, and a unit diagonal by way of `scale`."""
    values, spans = matrix
    for at in range(0, (size + 1) * tableau.shape[1], LANES):
        store(tableau, at, 0.0)
    for row in range(size):
        column = np.int64(live[row])
        start, stop = spans[column, 0], spans[column, 1]
        for at in range(start, stop, LANES):
            store(weighted, at, load(values, column * values.shape[1] + at) * load(weights, at))
        own = scale[row] = 1 / np.sqrt(dot(matrix, column, weighted, start, stop) + 1e-6)
        for earlier in range(row):
            product = dot(matrix, np.int64(live[earlier]), weighted, start, stop)
            tableau[row, earlier] = tableau[earlier, row] = product * own * scale[earlier]
        tableau[row, row] = 1 + POISSON.ridge
