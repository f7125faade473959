"""Signed least squares with fixed weights on the GPU."""

import cupy
import numpy as np

from xrfmap.grid import ceil_div
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import cuda
from xrfmap.kernels.gpu._fitting import Launch, uploaded
from xrfmap.kernels.problems import WeightedProblem

# As in weighted.cu.
_PIXELS, _THREADS, _THREADS_ACROSS = 64, 256, 16
_WIDEST = 6


def fit(problem: WeightedProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    width, channels = problem.sums.values.shape
    arrays = uploaded(problem, lambda: (problem.weights, problem.sums.values.T, problem.mixing))
    sizes = map(np.int32, (channels, len(problem.mixing), problem.lines))
    per_thread = ceil_div(width, _THREADS_ACROSS)
    wide = ceil_div(per_thread, ceil_div(per_thread, _WIDEST))
    launch = Launch(problem, spectra, valid)
    blocks = ceil_div(launch.pixels, _PIXELS)
    projected = cupy.empty((blocks * _PIXELS, width), np.float32)
    cuda.kernel("weighted", "fit_weighted", T=spectra.dtype, WIDE=wide)(
        (blocks,), (_THREADS,), (*launch.arguments, projected, *arrays, *sizes)
    )
    return launch.maps, launch.total
