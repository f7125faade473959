"""Signed least squares with fixed weights on the GPU."""

from typing import Any

import cupy
import numpy as np

from xrfmap.grid import ceil_div
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import _fitting, cuda
from xrfmap.kernels.problems import WeightedProblem

# As in weighted.cu.
_PIXELS, _THREADS, _THREADS_ACROSS = 128, 256, 8
_WIDEST = 9


def fit(problem: WeightedProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    return _fitting.run(_prepare, problem, spectra, valid)


def _prepare(
    problem: WeightedProblem, dtype: np.dtype, constants: _fitting.Constants
) -> _fitting.Launch:
    width, channels = problem.sums.values.shape
    arguments = (
        *constants.send(problem.weights, problem.sums.values, problem.mixing),
        *map(np.int32, (channels, len(problem.mixing), problem.lines)),
    )
    per_thread = ceil_div(width, _THREADS_ACROSS)
    wide = ceil_div(per_thread, ceil_div(per_thread, _WIDEST))
    kernel = cuda.kernel("weighted", "fit_weighted", T=dtype, WIDE=wide)

    def launch(pixels: int, common: tuple[Any, ...]) -> None:
        blocks = ceil_div(pixels, _PIXELS)
        projected = cupy.empty((blocks * _PIXELS, width), np.float32)
        kernel((blocks,), (_THREADS,), (*common, projected, *arguments))

    return launch
