"""A measured spectrum made ready for fitting: a range, weights and a smooth continuum."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.interpolate import BSpline
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

_SIGMAS_PER_KNOT = 18


@dataclass(frozen=True, eq=False)
class Target:
    """The channels [lo, hi) of `spectrum`, whose peaks are about `sigma` channels wide.

    No model follows a spectrum of millions of counts to within its counting noise. `tolerance`
    is the relative misfit across a peak that is let pass as well, so that the largest peaks do
    not decide everything. `play` is how far, in standard deviations, a peak may sit off its place,
    and `doubt` any further counts that a channel may be off by.
    """

    spectrum: np.ndarray
    lo: int
    hi: int
    sigma: float
    tolerance: float
    play: float = 0.0
    doubt: np.ndarray | float = 0.0

    @cached_property
    def channels(self) -> np.ndarray:
        return np.arange(self.lo, self.hi, dtype=float)

    @property
    def counts(self) -> np.ndarray:
        return self.spectrum[self.lo : self.hi]

    @cached_property
    def level(self) -> np.ndarray:
        """The expected counts, roughly. Weights from a channel's own would bias the fit low."""
        return ndimage.gaussian_filter1d(self.spectrum, self.sigma / 2)[self.lo : self.hi]

    @cached_property
    def passed(self) -> np.ndarray:
        """The counts by which each channel may be off, besides its noise."""
        flanks = self.play * self.sigma * np.gradient(self.level)
        # Lines have Lorentzian wings, which the model lacks.
        wide = ndimage.gaussian_filter1d(self.spectrum, 3 * self.sigma)[self.lo : self.hi]
        parts = (self.tolerance * self.level, flanks, self.play / 8 * wide, self.doubt)
        return np.sqrt(sum(np.square(part) for part in parts))

    @cached_property
    def weights(self) -> np.ndarray:
        """1 / standard deviation. What is `passed` does not average out across a peak."""
        return (np.maximum(self.level, 1) + self.sigma * self.passed**2) ** -0.5

    @cached_property
    def continuum(self) -> np.ndarray:
        """(channel, spline): too stiff to follow a peak."""
        pieces = max(1, round((self.hi - self.lo) / (_SIGMAS_PER_KNOT * self.sigma)))
        knots = np.pad(np.linspace(self.lo, self.hi, pieces + 1), 3, mode="edge")
        return BSpline.design_matrix(self.channels, knots, 3).toarray()

    def solve(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Non-negative coefficients of `columns` and then the continuum, and weighted residuals."""
        matrix = np.hstack([columns, self.continuum]) * self.weights[:, None]
        data = self.counts * self.weights
        norms = np.maximum(np.linalg.norm(matrix, axis=0), 1e-150)
        coefficients = solve_normal((matrix / norms).T @ (matrix / norms), data @ matrix / norms)
        return coefficients / norms, matrix @ (coefficients / norms) - data


def solve_normal(gram: np.ndarray, projections: np.ndarray) -> np.ndarray:
    """Non-negative least squares from the normal equations of columns of unit length."""
    lower = np.linalg.cholesky(gram + 1e-9 * np.eye(len(gram)))
    return nnls(lower.T, solve_triangular(lower, projections, lower=True), maxiter=30 * len(gram))[
        0
    ]
