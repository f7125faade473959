"""The three methods: each one's problem for the kernels, its maps, and its fit of a sum."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from xrfmap.kernels import problems
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Arrays
from xrfmap.ops.fit.templates import Template
from xrfmap.physics import continuum
from xrfmap.physics.least_squares import non_negative


class Method(ABC):
    """A method set up for one detector. `sample` is the sum of a sample over the fit range."""

    # The maps beside `data`: those with a plane for each component, images, and the misfit.
    stacks: ClassVar[tuple[str, ...]] = ()
    images: ClassVar[tuple[str, ...]] = ()
    quality: ClassVar[str]
    sampled: ClassVar[bool] = True
    problem: Any

    @abstractmethod
    def __init__(self, template: Template, background: bool, rcond: float, sample: np.ndarray):
        """Build `problem`."""

    @abstractmethod
    def curves(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The peaks and the background that this method finds in the sum spectrum."""

    @staticmethod
    @abstractmethod
    def finish_rows(rows: Array, lines: int, xp: Any) -> Array:
        """On the device and in place, for the kernel's rows once they are summed over detectors."""

    @staticmethod
    @abstractmethod
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        """The maps and the tallies, from those rows on the host."""


class Nnls(Method):
    images = ("background",)
    quality = "r_factor"
    sampled = False

    def __init__(self, template: Template, background: bool, rcond: float, sample: np.ndarray):
        self.peaks = template.peaks
        scale = template.calibration or continuum.NOMINAL_CALIBRATION
        snip = continuum.snip_neighbours(len(self.peaks), scale, template.snip_width)
        snip = snip if background else snip[:0]
        self.problem = problems.NnlsProblem.of(template.channels, self.peaks, snip)

    def curves(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        background = continuum.snip(total, self.problem.neighbours)
        return self.peaks @ non_negative(self.peaks, total - background), background

    @staticmethod
    def finish_rows(rows: Array, lines: int, xp: Any) -> Array:
        residual, magnitude = rows[lines + 1], rows[lines + 2]
        residual /= xp.maximum(magnitude, 1e-30)
        return rows

    @staticmethod
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        return {"data": rows[:lines], "background": rows[lines], "r_factor": rows[lines + 1]}


class _WithContinuum(Method):
    stacks = ("sigma",)
    quality = "chi2"

    def __init__(self, template: Template, background: bool, rcond: float, sample: np.ndarray):
        self.peaks, self.background, self.rcond = template.peaks, background, rcond
        smooth = self._smooth()
        learnt = continuum.learn(self.peaks, smooth, sample)
        # This object is sent to the workers, so it keeps no columns that can be made again.
        self.rough, self.weights = learnt.continuum[:, smooth.shape[1] :].copy(), learnt.weights
        self.problem = self._problem(template.channels, np.hstack([self.peaks, learnt.continuum]))

    def curves(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrix = np.hstack([self.peaks, self._smooth(), self.rough])
        x = self._solved(matrix, total)
        peaks = self.peaks @ x[: self.peaks.shape[1]]
        return peaks, matrix @ x - peaks

    def _smooth(self) -> np.ndarray:
        return continuum.smooth_columns(self.peaks) if self.background else self.peaks[:, :0]

    @abstractmethod
    def _problem(self, channels: tuple[int, int], matrix: np.ndarray) -> Any:
        """What the kernel needs to fit the peaks and the continuum in `matrix`."""

    @abstractmethod
    def _solved(self, matrix: np.ndarray, total: np.ndarray) -> np.ndarray:
        """The coefficients for the sum spectrum."""

    @staticmethod
    def finish_rows(rows: Array, lines: int, xp: Any) -> Array:
        never_negative, variances = rows[lines:], rows[lines : 2 * lines]
        xp.maximum(never_negative, 0, out=never_negative)
        xp.sqrt(variances, out=variances)
        misfit, expected = rows[2 * lines], rows[2 * lines + 1]
        # Where noise explains nothing, as in an empty spectrum, the misfit stands by itself.
        misfit /= expected + (expected == 0)
        return rows

    @staticmethod
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        return {"data": rows[:lines], "sigma": rows[lines : 2 * lines], "chi2": rows[2 * lines]}


class Weighted(_WithContinuum):
    def _problem(self, channels: tuple[int, int], matrix: np.ndarray) -> problems.WeightedProblem:
        lines = self.peaks.shape[1]
        return problems.WeightedProblem.of(channels, matrix, lines, self.weights, self.rcond)

    def _solved(self, matrix: np.ndarray, total: np.ndarray) -> np.ndarray:
        solution = self.problem.solution
        return (solution @ ((total * self.problem.weights) @ matrix)) @ solution


class Poisson(_WithContinuum):
    def _problem(self, channels: tuple[int, int], matrix: np.ndarray) -> problems.PoissonProblem:
        return problems.PoissonProblem.of(channels, matrix, self.peaks.shape[1])

    def _solved(self, matrix: np.ndarray, total: np.ndarray) -> np.ndarray:
        unit = continuum.count_unit(total)
        return continuum.likeliest(matrix, total / unit) * unit

    @staticmethod
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        unconverged, negative = (np.asarray(np.count_nonzero(row > 0)) for row in rows[-2:])
        tallies = {"unconverged": unconverged, "negative": negative}
        return _WithContinuum.maps(rows, lines) | tallies


METHODS: dict[str, type[Method]] = {"nnls": Nnls, "weighted": Weighted, "poisson": Poisson}
