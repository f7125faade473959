"""Solve least squares with many more rows than columns, several times faster by a Gram matrix.

Column-major matrices are the fastest to multiply by weights.
"""

from collections.abc import Callable

import numpy as np

# Unit columns with a smaller part of their own lose too many digits in a Gram matrix.
_LEAST_OWN_PART = 1e-3


def non_negative_solver(matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that gives a spectrum's non-negative least-squares coefficients."""
    from scipy.optimize import nnls

    gram = matrix.T @ matrix
    lengths = np.sqrt(np.diag(gram))
    try:
        lower = np.linalg.cholesky(gram / lengths / lengths[:, None])
    except np.linalg.LinAlgError:
        lower = np.zeros_like(gram)
    if np.diag(lower).min() > _LEAST_OWN_PART:
        triangle, basis = lower.T, None
    else:
        basis, triangle = np.linalg.qr(matrix / lengths)

    def solve(spectrum: np.ndarray) -> np.ndarray:
        if basis is None:
            side = np.linalg.solve(lower, spectrum @ matrix / lengths)
        else:
            side = spectrum @ basis
        return nnls(triangle, side, maxiter=50 * len(lengths))[0] / lengths

    return solve


def non_negative(matrix: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
    return non_negative_solver(matrix)(spectrum)


def signed(matrix: np.ndarray, side: np.ndarray, prior: np.ndarray | float = 0.0) -> np.ndarray:
    """Solve least squares without bounds. `prior` is the coefficients' inverse variance about 0."""
    gram = matrix.T @ matrix
    gram[np.diag_indices_from(gram)] += prior + 1e-12 * np.diag(gram)
    return np.linalg.solve(gram, side @ matrix)
