"""SNIP background and non-negative least squares on the GPU."""

import numpy as np

from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu._fitting import Launch, uploaded
from xrfmap.kernels.problems import NnlsProblem

_THREADS = 128


def fit(problem: NnlsProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    columns = problem.columns
    size, channels = columns.values.shape
    arrays = uploaded(
        problem,
        lambda: (columns.values, columns.spans, problem.gram, problem.areas, problem.neighbours),
    )
    sizes = map(np.int32, (len(problem.neighbours), channels, size))
    spectrum, tableau = 4 * (channels + 1), 8 * (size + 1) * size
    workspace = 8 * (2 * size + 1) + spectrum + max(spectrum, tableau)
    launch = Launch(problem, spectra, valid)
    launch.block_per_pixel("nnls", workspace, (*arrays, *sizes), THREADS=_THREADS)
    return launch.maps, launch.total
