"""The three methods: each one's problem for the kernels, its maps, and its fit of a sum."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from xrfmap.kernels import problems
from xrfmap.ops.base import Arrays
from xrfmap.ops.fit.templates import Template
from xrfmap.physics import continuum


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
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        """The maps and the tallies, from the kernel's rows summed over detectors."""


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
        return self.peaks @ continuum.non_negative(self.peaks, total - background), background

    @staticmethod
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        background, residual, magnitude = rows[lines:]
        r_factor = residual / np.maximum(magnitude, 1e-30)
        return {"data": rows[:lines], "background": background, "r_factor": r_factor}


class _WithContinuum(Method):
    stacks = ("sigma",)
    quality = "chi2"

    def __init__(self, template: Template, background: bool, rcond: float, sample: np.ndarray):
        peaks = template.peaks
        smooth = continuum.smooth_columns(peaks) if background else peaks[:, :0]
        learnt = continuum.learn(peaks, smooth, sample)
        self.lines, self.weights = peaks.shape[1], learnt.weights
        self.matrix = np.hstack([peaks, learnt.continuum])

    def _split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        peaks = self.matrix[:, : self.lines] @ x[: self.lines]
        return peaks, self.matrix @ x - peaks

    @staticmethod
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        misfit, expected = np.maximum(rows[2 * lines : 2 * lines + 2], 0)
        return {
            "data": rows[:lines],
            "sigma": np.sqrt(np.maximum(rows[lines : 2 * lines], 0)),
            # Where noise explains nothing, as in an empty spectrum, the misfit stands by itself.
            "chi2": misfit / np.where(expected == 0, 1, expected),
        }


class Weighted(_WithContinuum):
    def __init__(self, template: Template, background: bool, rcond: float, sample: np.ndarray):
        super().__init__(template, background, rcond, sample)
        self.rcond = rcond
        self.problem = problems.WeightedProblem.of(
            template.channels, self.matrix, self.lines, self.weights, rcond
        )

    def curves(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        root = np.sqrt(self.weights)
        basis, solution = problems.orthonormalised(self.matrix * root[:, None], self.rcond)
        return self._split((total * root) @ basis @ solution)


class Poisson(_WithContinuum):
    def __init__(self, template: Template, background: bool, rcond: float, sample: np.ndarray):
        super().__init__(template, background, rcond, sample)
        self.problem = problems.PoissonProblem.of(template.channels, self.matrix, self.lines)

    def curves(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        unit = continuum.count_unit(total)
        return self._split(continuum.likeliest(self.matrix, total / unit) * unit)

    @staticmethod
    def maps(rows: np.ndarray, lines: int) -> Arrays:
        unconverged, negative = (np.asarray(np.count_nonzero(row > 0)) for row in rows[-2:])
        tallies = {"unconverged": unconverged, "negative": negative}
        return _WithContinuum.maps(rows, lines) | tallies


METHODS: dict[str, type[Method]] = {"nnls": Nnls, "weighted": Weighted, "poisson": Poisson}
