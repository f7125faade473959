"""Lawson and Hanson's active-set method, on a tableau that is updated by the sweep operator.

A tableau is float64 with rows of whole vectors: `size` rows of a Gram matrix G with a unit
diagonal, then the right-hand side b. Once a set of columns has been swept, the last row holds the
least-squares solution for those and the negative gradient for the others, and their block of G
holds its negative inverse. A column enters or leaves for one rank-1 update.
"""

import numpy as np

from xrfmap.kernels.cpu._vectors import LANES, internal, load, store

# Below this squared distance from the span of the free columns, a column is one of them.
_DEPENDENT = 1e-11
# The diagonal is at most -1 for a column that has been swept in, and at least 0 for any other.
_FREE = -0.5
_GRADIENT_TOLERANCE = 1e-12
_PIVOTS_PER_COLUMN = 20


@internal
def sweep(tableau: np.ndarray, size: int, pivot: int, sign: float) -> None:
    """Sweep a column in (`sign` 1) or out (-1)."""
    stride = tableau.shape[1]
    inverse = 1 / tableau[pivot, pivot]
    for row in range(size + 1):
        if row != pivot:
            factor = tableau[row, pivot] * inverse
            for column in range(0, size, LANES):
                at = row * stride + column
                lead = load(tableau, pivot * stride + column)
                store(tableau, at, load(tableau, at) - lead * factor)
            tableau[row, pivot] = sign * factor
    for at in range(pivot * stride, pivot * stride + size, LANES):
        store(tableau, at, load(tableau, at) * (sign * inverse))
    tableau[pivot, pivot] = -inverse


@internal
def solve(tableau: np.ndarray, size: int, x: np.ndarray) -> None:
    """Set `x` to the minimum of x'Gx / 2 - b'x over x >= 0. The tableau is used up."""
    tolerance = 0.0
    for column in range(size):
        x[column] = 0
        if tableau[size, column] * _GRADIENT_TOLERANCE > tolerance:
            tolerance = tableau[size, column] * _GRADIENT_TOLERANCE
    for _ in range(_PIVOTS_PER_COLUMN * size):
        # Walk towards the solution for the free columns until the first of them reaches 0.
        # If none does, free the column with the steepest descent.
        leaving, step = -1, 1.0
        entering, steepest = -1, tolerance
        for column in range(size):
            value, diagonal = tableau[size, column], tableau[column, column]
            if diagonal < _FREE and value < 0 and x[column] <= step * (x[column] - value):
                leaving, step = column, x[column] / (x[column] - value)
            if value > steepest and diagonal > _DEPENDENT:
                entering, steepest = column, value
        for column in range(size):
            if tableau[column, column] < _FREE:
                moved = x[column] + step * (tableau[size, column] - x[column])
                x[column] = moved if moved > 0 and column != leaving else 0.0
        if leaving < 0 and entering < 0:
            break
        sweep(tableau, size, entering if leaving < 0 else leaving, 1.0 if leaving < 0 else -1.0)
