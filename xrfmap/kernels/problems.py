"""The matrices that the fit kernels need, prepared once on the host for either device.

Each of the kernel modules `nnls`, `weighted` and `poisson` has one function,
`fit(problem, spectra, valid)`. `spectra` is (pixel, channel) in any integer or float dtype and
`valid` is (pixel,) or None. It returns float32 maps of shape (`problem.rows`, pixel), NaN at
invalid pixels, and the float64 sum of the valid spectra over the fit range.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A column is cut to 0 where it has fallen this far below its peak, which float32 cannot see.
_NEGLIGIBLE = 1e-9
# The share of a column's squared norm that binning may cost in the Fisher matrix.
_BINNING_LOSS = 0.01
# The share of any mixture's squared norm that it may cost while the optimum is still far off.
_COARSE_LOSS = 0.08
_WIDEST_BIN = 8
_LEAST_OWN_PART, _WORST_CONDITION = 0.25, 30
# A Gram matrix squares the condition number, and this one still leaves it ten digits.
_WORST_CONDITION_FOR_GRAM = 1e3


class PoissonSettings(NamedTuple):
    """The Poisson solver's constants on both devices. It scales each spectrum to a sum of 1."""

    # After the `plain_steps`, an EM step also multiplies by the root of the last one's factor.
    em_steps: int = 10
    plain_steps: int = 2
    most_momentum: float = 4.0
    newton_steps: int = 60
    backtracks: int = 12
    # A pixel has converged after a step that promised less than `tolerance` in log-likelihood,
    # or less than float32 can resolve. Small values converge as if they were `fewest_counts`.
    tolerance: float = 1e-4
    resolution: float = 2e-10
    fewest_counts: float = 100.0
    # A Hessian is kept after a first step that promised less than `near`, and then for as long
    # as each step promises less than `progress` times the one before.
    near: float = 50.0
    progress: float = 0.2
    # After this many steps none is kept: beside a trace near 0, an old one can go round in circles.
    thrifty_steps: int = 8
    # A column starts a Newton step free if it would stay above 0 after `staying` times its own
    # step, and its squared distance from the free ones before it is more than `apart`.
    staying: float = 2.0
    apart: float = 1e-3
    # Keeps the model above 0 in every channel.
    floor: float = 1e-12
    # Keeps a Hessian summed in float32 positive definite. It does not move the optimum.
    ridge: float = 4e-6


POISSON = PoissonSettings()


@dataclass(frozen=True, eq=False)
class Columns:
    """float32 `values` (column, channel), 0 outside each column's half-open `spans`.

    A channel here is the sum of `bin` channels of the spectrum.
    """

    values: np.ndarray
    spans: np.ndarray
    bin: int

    @classmethod
    def of(cls, matrix: np.ndarray, bin: int = 1) -> "Columns":
        """Make the columns from a (channel, column) matrix that is already binned by `bin`."""
        values = np.array(matrix.T, dtype=np.float32, order="C")
        size = np.abs(values)
        seen = size > _NEGLIGIBLE * size.max(axis=1, keepdims=True)
        first, last = seen.argmax(axis=1), len(matrix) - seen[:, ::-1].argmax(axis=1)
        spans = np.stack([first, last], axis=1) * seen.any(axis=1, keepdims=True)
        values *= seen
        return cls(values, spans.astype(np.int32), bin)


@dataclass(frozen=True, eq=False)
class NnlsProblem:
    """A fit that takes off SNIP's background and then solves non-negative least squares.

    The rows of the result are each column's counts, the background's sum, and the numerator and
    the denominator of the R factor.

    Attributes
    ----------
    columns, gram
        The columns scaled to unit length, and their float64 Gram matrix.
    areas
        Counts per unit of each scaled column.
    neighbours
        uint16 (pass, channel, 2): the two channels that SNIP averages. No pass, no background.
    """

    channels: tuple[int, int]
    columns: Columns
    gram: np.ndarray
    areas: np.ndarray
    neighbours: np.ndarray

    @classmethod
    def of(cls, channels: tuple[int, int], matrix: np.ndarray, snip: np.ndarray) -> "NnlsProblem":
        lengths = np.linalg.norm(matrix, axis=0)
        unit = matrix / np.where(lengths > 0, lengths, 1)
        columns = Columns.of(unit)
        # The Gram matrix must be that of the rounded columns, or their collinearity would
        # amplify the mismatch.
        rounded = columns.values.astype(np.float64)
        neighbours = np.ascontiguousarray(snip, dtype=np.uint16)
        return cls(channels, columns, rounded @ rounded.T, unit.sum(axis=0), neighbours)

    @property
    def rows(self) -> int:
        return len(self.areas) + 3


@dataclass(frozen=True, eq=False)
class WeightedProblem:
    """A fit by signed least squares with fixed weights, so all but one sum is linear in the data.

    The rows of the result are each line's counts, each line's variance, the weighted sum of
    squared residuals, and the value that Poisson noise alone would give that sum.

    Attributes
    ----------
    sums
        What a spectrum is multiplied with: `rank` columns that span the model, one for each
        line's variance, and one for the expected sum.
    mixing
        float64 (rank, lines + rank). It takes the first `rank` products to the counts of the
        lines, and to coordinates in an orthonormal basis of the weighted model.
    solution
        (rank, column). It takes coordinates in that basis to the columns' coefficients.
    """

    channels: tuple[int, int]
    lines: int
    weights: np.ndarray
    sums: Columns
    mixing: np.ndarray
    solution: np.ndarray

    @classmethod
    def of(
        cls,
        channels: tuple[int, int],
        matrix: np.ndarray,
        lines: int,
        weights: np.ndarray,
        rcond: float,
    ) -> "WeightedProblem":
        """Prepare the fit. The first `lines` columns are reported; the others are continuum."""
        weights = weights.astype(np.float32)
        root = np.sqrt(weights, dtype=np.float64)[:, None]
        weighed = matrix * root
        basis, solution = _orthonormalised(weighed, rcond)
        spanning, coordinates = _mostly_banded(weighed, basis)
        rank = len(coordinates)
        sums = np.empty((rank + lines + 1, len(matrix)), np.float32).T
        np.multiply(spanning, root, out=sums[:, :rank])
        responses = (solution[:, :lines].T @ basis.T).T
        responses *= root
        np.square(responses, out=sums[:, rank:-1])
        sums[:, -1] = weights * (1 - np.einsum("ij,ij->i", basis, basis))
        mixing = np.ascontiguousarray(np.hstack([coordinates @ solution[:, :lines], coordinates]))
        return cls(channels, lines, weights, Columns.of(sums), mixing, solution)

    @property
    def rows(self) -> int:
        return 2 * self.lines + 2


@dataclass(frozen=True, eq=False)
class PoissonProblem:
    """A fit by non-negative maximum likelihood, for columns that are not negative and sum to 1.

    The rows of the result are those of a WeightedProblem, then 1 where a pixel did not
    converge, then 1 where it held a negative value, which is fitted as 0.

    Attributes
    ----------
    lines
        How many columns are reported; the others are continuum.
    binned
        The columns in bins too narrow to blur them, from which the variances come cheaper.
    coarse
        The columns in wider bins, for the EM steps and the first Hessian. These lead towards the
        optimum, but have no say in where it is.
    """

    channels: tuple[int, int]
    lines: int
    columns: Columns
    binned: Columns
    coarse: Columns

    @classmethod
    def of(cls, channels: tuple[int, int], matrix: np.ndarray, lines: int) -> "PoissonProblem":
        gram = matrix.T @ matrix
        margin = POISSON.ridge * np.diag(np.diag(gram))
        binned = coarse = (matrix, 1)
        for width in range(2, _WIDEST_BIN + 1):
            wider = _in_bins(matrix, width)
            kept = wider.T @ wider / width
            is_sharp = (np.diag(kept) >= (1 - _BINNING_LOSS) * np.diag(gram))[:lines].all()
            if binned[1] == width - 1 and is_sharp:
                binned = (wider, width)
            if np.linalg.eigvalsh(kept - (1 - _COARSE_LOSS) * gram + margin)[0] >= 0:
                coarse = (wider, width)
            if width not in (binned[1], coarse[1]):
                break
        return cls(channels, lines, Columns.of(matrix), Columns.of(*binned), Columns.of(*coarse))

    @property
    def rows(self) -> int:
        return 2 * self.lines + 4


def _in_bins(matrix: np.ndarray, width: int) -> np.ndarray:
    sums = matrix[::width].copy()
    for offset in range(1, width):
        part = matrix[offset::width]
        sums[: len(part)] += part
    return sums


def _orthonormalised(matrix: np.ndarray, rcond: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `basis` and `solution`, such that `y @ basis @ solution` fits `matrix` to `y`.

    Columns are scaled to one length first, so that `rcond` judges their shapes alone.
    """
    gram = matrix.T @ matrix
    lengths = np.sqrt(np.diag(gram))
    lengths[lengths == 0] = 1
    gram = gram / lengths / lengths[:, None]
    least, most = np.linalg.eigvalsh(gram)[[0, -1]]
    if least > most * max(rcond, 1 / _WORST_CONDITION_FOR_GRAM) ** 2:
        # No direction is dropped, so any orthonormal basis will do, and this is far faster.
        solution = np.linalg.inv(np.linalg.cholesky(gram)) / lengths
        return (solution @ matrix.T).T, solution
    basis, singular, directions = np.linalg.svd(matrix / lengths, full_matrices=False)
    kept = singular > rcond * singular[0]
    return basis[:, kept], directions[kept] / singular[kept, None] / lengths


def _mostly_banded(matrix: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose well-conditioned, mostly narrow columns that span what the orthonormal `basis` does.

    The columns of `matrix` are narrow, and so cheap. One that nearly depends on the others is
    replaced by its independent part, which is wide, so that float32 suffices. The second result
    takes a spectrum's products with these columns to its coordinates in `basis`.
    """
    if basis.shape != matrix.shape:
        return basis, np.eye(basis.shape[1])
    inside = basis.T @ matrix
    lengths = np.linalg.norm(inside, axis=0)
    inside /= lengths
    own, triangle = np.linalg.qr(inside)
    crowded = np.abs(np.diag(triangle)) < _LEAST_OWN_PART
    inside[:, crowded] = own[:, crowded]
    least, most = np.linalg.eigvalsh(inside.T @ inside)[[0, -1]]
    if most >= least * _WORST_CONDITION**2:
        return basis, np.eye(len(inside))
    columns = matrix / lengths
    columns[:, crowded] = basis @ own[:, crowded]
    return columns, np.linalg.inv(inside)
