"""Lawson and Hanson's active-set method, on a tableau that is updated by the sweep operator.

A tableau is float64 with rows of whole vectors: `size` rows of a Gram matrix G with a unit
diagonal, the right-hand side b, a row of scratch and a copy of the diagonal. Once a set of columns
has been swept, the row of b holds the least-squares solution for those and the negative gradient
for the others, and their block of G holds its negative inverse. A column enters or leaves for one
rank-1 update.
"""

import numpy as np

from xrfmap.kernels.cpu._arrays import aligned, padded
from xrfmap.kernels.cpu._vectors import (
    LANES,
    double,
    if_less,
    internal,
    item,
    lane_max,
    load,
    store,
)

# Below this squared distance from the span of the free columns, a column is one of them.
_DEPENDENT = 1e-11
# The diagonal is at most -1 for a column that has been swept in, and at least 0 for any other.
FREE = -0.5
_GRADIENT_TOLERANCE = 1e-12
_PIVOTS_PER_COLUMN = 20


def new_tableau(size: int) -> np.ndarray:
    return aligned(size + 3, padded(size), dtype=np.float64)


@internal
def sweep(tableau: np.ndarray, size: int, pivot: int, sign: float) -> None:
    """Sweep a column in (`sign` 1) or out (-1), and keep the copy of the diagonal up to date."""
    stride = tableau.shape[1]
    factors, diagonal = (size + 1) * stride, (size + 2) * stride
    inverse, side = 1 / tableau[pivot, pivot], tableau[size, pivot]
    for at in range(0, size, LANES):
        store(tableau, factors + at, load(tableau, pivot * stride + at))
    for at in range(0, size, LANES):
        lead = load(tableau, factors + at)
        scaled = lead * inverse
        for row in range(size):
            cell = row * stride + at
            store(tableau, cell, load(tableau, cell) - scaled * item(tableau, factors + row))
        store(tableau, size * stride + at, load(tableau, size * stride + at) - scaled * side)
        store(tableau, diagonal + at, load(tableau, diagonal + at) - scaled * lead)
        store(tableau, pivot * stride + at, scaled * sign)
    for row in range(size):
        tableau[row, np.uint64(pivot)] = item(tableau, pivot * stride + row)
    tableau[size, pivot] = side * inverse * sign
    tableau[pivot, pivot] = tableau[size + 2, pivot] = -inverse


@internal
def start(tableau: np.ndarray, size: int, x: np.ndarray) -> None:
    """Start with x = 0 and no free column, from a newly filled tableau, 0 beyond `size`."""
    for at in range(0, size, LANES):
        store(x, at, 0.0)
        store(tableau, (size + 2) * tableau.shape[1] + at, 0.0)
    for column in range(size):
        tableau[size + 2, column] = tableau[column, column]


@internal
def solve(tableau: np.ndarray, size: int, x: np.ndarray) -> None:
    """Move `x`, of whole vectors, to the minimum of x'Gx / 2 - b'x over x >= 0."""
    sides, diagonal = size * tableau.shape[1], (size + 2) * tableau.shape[1]
    largest = double(0.0)
    for at in range(sides, sides + size, LANES):
        largest = if_less(largest, load(tableau, at), load(tableau, at), largest)
    tolerance = lane_max(largest) * _GRADIENT_TOLERANCE
    for _ in range(_PIVOTS_PER_COLUMN * size):
        descent = overshoot = double(0.0)
        for at in range(0, size, LANES):
            value, own = load(tableau, sides + at), load(tableau, diagonal + at)
            descent = if_less(descent, if_less(_DEPENDENT, own, value, 0.0), value, descent)
            overshoot = if_less(own, FREE, if_less(value, 0.0, 1.0, overshoot), overshoot)
        # Walk towards the solution for the free columns until the first of them reaches 0.
        # If none does, free the column with the steepest descent.
        pivot, step, sign = -1, 1.0, 1.0
        if lane_max(overshoot) > 0:
            sign = -1.0
            for column in range(size):
                aim = item(tableau, sides + column)
                falls = (item(tableau, diagonal + column) < FREE) & (aim < 0)
                if falls and x[column] <= step * (x[column] - aim):
                    pivot, step = column, x[column] / (x[column] - aim)
        else:
            steepest = lane_max(descent)
            for column in range(size if steepest > tolerance else 0):
                if item(tableau, sides + column) == steepest:
                    pivot = column
                    if item(tableau, diagonal + column) > _DEPENDENT:
                        break
        for at in range(0, size, LANES):
            moved = load(x, at) + (load(tableau, sides + at) - load(x, at)) * step
            moved = if_less(0.0, moved, moved, 0.0)
            store(x, at, if_less(load(tableau, diagonal + at), FREE, moved, 0.0))
        if pivot < 0:
            break
        x[pivot] = 0
        sweep(tableau, size, pivot, sign)
