"""Non-negative Poisson maximum likelihood on the GPU."""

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
from xrfmap.kernels.problems import POISSON, Columns, PoissonProblem

# Threads in a block, and the blocks that a multiprocessor must have registers for.
_THREADS, _BLOCKS = 256, 4
_SETTINGS = {name.upper(): value for name, value in POISSON._asdict().items()}


def fit(problem: PoissonProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    (size, channels), bins = problem.columns.values.shape, problem.binned.values.shape[1]
    width, binned_width = rounded_up(channels, WARP_CHANNELS), rounded_up(bins, WARP_CHANNELS)
    stride = rounded_up(size, 2)
    arrays = uploaded(
        problem,
        lambda: (*_banded(problem.columns, width), *_banded(problem.binned, binned_width)),
    )
    sizes = map(np.int32, (len(arrays[2]), len(arrays[5]), channels, bins, size, problem.lines))
    workspace = 3 * 4 * width + (5 * 8 + 2 * 4) * stride + tableau_bytes(stride)
    shape = {"WIDTH": width, "BINS": binned_width, "STRIDE": stride}
    launch = Launch(problem, spectra, valid)
    launch.block_per_pixel(
        "poisson",
        workspace,
        (*arrays, *sizes),
        THREADS=_THREADS,
        BLOCKS=_BLOCKS,
        **shape,
        **_SETTINGS,
    )
    return launch.maps, launch.total


def _banded(columns: Columns, width: int) -> tuple[np.ndarray, ...]:
    """The values and spans of a `Banded`, and the pairs of its `Overlaps`."""
    values, spans = in_fours(columns, width)
    a, b = np.triu_indices(len(spans))
    first, last = np.maximum(spans[a, 0], spans[b, 0]), np.minimum(spans[a, 1], spans[b, 1])
    widest = np.argsort(first - last, kind="stable")[: np.count_nonzero(first < last)]
    return values, spans, np.column_stack([a, b, first, last])[widest].astype(np.int32)
