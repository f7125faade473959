"""Non-negative Poisson maximum likelihood on the GPU."""

import numpy as np

from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu._fitting import Launch, uploaded
from xrfmap.kernels.problems import POISSON, Columns, PoissonProblem

# Threads in a block, and the blocks that a multiprocessor must have registers for.
_THREADS, _BLOCKS = 256, 4
_SETTINGS = {name.upper(): value for name, value in POISSON._asdict().items()}


def fit(problem: PoissonProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    size, channels = problem.columns.values.shape
    arrays = uploaded(problem, lambda: (*_in_fours(problem.columns), *_in_fours(problem.binned)))
    sizes = map(np.int32, (channels, problem.binned.values.shape[1], size, problem.lines))
    workspace = 3 * 4 * (channels + 3) + 8 * ((size + 7) * size + 1) + 4 * size
    launch = Launch(problem, spectra, valid)
    launch.block_per_pixel(
        "poisson", workspace, (*arrays, *sizes), THREADS=_THREADS, BLOCKS=_BLOCKS, **_SETTINGS
    )
    return launch.maps, launch.total


def _in_fours(columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    values = np.pad(columns.values, ((0, 0), (0, -columns.values.shape[1] % 4)))
    return values, (columns.spans + np.array([0, 3], np.int32)) // 4
