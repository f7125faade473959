"""SNIP background and non-negative least squares on the GPU."""

import numpy as np

from xrfmap.grid import rounded_up
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu._fitting import (
    WARP_CHANNELS,
    Launch,
    in_fours,
    tableau_bytes,
    uploaded,
)
from xrfmap.kernels.problems import NnlsProblem

# A thread keeps its channels in registers, so a long range gets more threads.
_THREADS, _CHANNELS_PER_THREAD = (128, 256, 512, 1024), 16


def fit(problem: NnlsProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    size, channels = problem.columns.values.shape
    threads = next((n for n in _THREADS if n * _CHANNELS_PER_THREAD >= channels), _THREADS[-1])
    # Kernels are compiled for rounded sizes, so that similar fits share them.
    width, stride = rounded_up(channels, max(threads, WARP_CHANNELS)), rounded_up(size, 2)

    def arrays() -> tuple[np.ndarray, ...]:
        gram = np.pad(problem.gram, ((0, 0), (0, stride - size)))
        offsets = np.pad(4 * problem.neighbours, ((0, 0), (0, width - channels), (0, 0)))
        return (*in_fours(problem.columns, width), gram, problem.areas, offsets)

    sizes = map(np.int32, (len(problem.neighbours), channels, size))
    workspace = 8 * stride + 4 * width + max(4 * width, tableau_bytes(stride))
    launch = Launch(problem, spectra, valid)
    arguments = (*uploaded(problem, arrays), *sizes)
    launch.block_per_pixel(
        "nnls", workspace, arguments, THREADS=threads, WIDTH=width, STRIDE=stride
    )
    return launch.maps, launch.total
