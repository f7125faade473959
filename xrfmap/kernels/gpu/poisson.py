"""Non-negative Poisson maximum likelihood on the GPU."""

import numpy as np

from xrfmap.grid import rounded_up
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import _fitting
from xrfmap.kernels.gpu._banded import STRETCH, banded
from xrfmap.kernels.problems import POISSON, PoissonProblem

# As in poisson.cu.
_THREADS = 128
_SETTINGS = {name.upper(): value for name, value in POISSON._asdict().items()}


def fit(problem: PoissonProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    return _fitting.run(_prepare, problem, spectra, valid)


def _prepare(
    problem: PoissonProblem, dtype: np.dtype, constants: _fitting.Constants
) -> _fitting.Launch:
    matrices = (problem.columns, problem.coarse, problem.binned)
    channels, _, bins = lengths = [matrix.values.shape[1] for matrix in matrices]
    width, coarse, _ = widths = [rounded_up(length, STRETCH) for length in lengths]
    arguments = (
        *(banded(constants, *pair) for pair in zip(matrices, widths, strict=True)),
        *map(np.int32, (channels, bins, problem.lines)),
    )
    stride = _fitting.tableau_stride(len(problem.columns.values))
    floats = width + max(coarse, _fitting.tiled_cells(stride)) + 4 * stride
    workspace = _fitting.PIXELS * (4 * floats + _fitting.margins_bytes(stride))
    macros = {"T": dtype, "WIDTH": width, "COARSE": coarse, "STRIDE": stride}
    macros["BLOCKS"] = _fitting.resident_threads(stride) // _THREADS
    return _fitting.with_workspace("poisson", _THREADS, workspace, arguments, macros | _SETTINGS)
