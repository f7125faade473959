"""SNIP background and non-negative least squares on the GPU."""

import numpy as np

from xrfmap.grid import rounded_up
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import _fitting
from xrfmap.kernels.gpu._banded import banded
from xrfmap.kernels.problems import NnlsProblem

# A thread keeps its channels in registers, so a long range gets more threads.
_THREADS, _CHANNELS_PER_THREAD = (128, 256, 512), 16
# The background, the residual and the magnitude.
_SUMS = 3
# The least squared distance from the free columns before it at which a column starts free.
_APART = 0.05


def fit(problem: NnlsProblem, spectra: Array, valid: Array | None) -> tuple[Array, Array]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    return _fitting.run(_prepare, problem, spectra, valid)


def _prepare(
    problem: NnlsProblem, dtype: np.dtype, constants: _fitting.Constants
) -> _fitting.Launch:
    size, channels = problem.columns.values.shape
    threads = next((n for n in _THREADS if n * _CHANNELS_PER_THREAD >= channels), _THREADS[-1])
    # Kernels are compiled for rounded sizes, so that similar fits share them.
    width, stride = rounded_up(channels, threads), _fitting.tableau_stride(size)
    swept = np.pad(_swept(problem.gram), (0, stride - size))
    neighbours = np.pad(problem.neighbours, ((0, 0), (0, width - channels), (0, 0)))
    arguments = (
        banded(constants, problem.columns, width),
        *constants.send(swept, problem.areas, neighbours),
        *map(np.int32, (len(neighbours), channels)),
    )
    floats = width + stride + _SUMS * threads // 32
    workspace = _fitting.PIXELS * (4 * floats + _fitting.margins_bytes(stride))
    macros = {"T": dtype, "THREADS": threads, "WIDTH": width, "STRIDE": stride}
    macros["BLOCKS"] = max(_fitting.resident_threads(stride) // threads, 1)
    return _fitting.with_workspace("nnls", threads, workspace, arguments, macros)


def _swept(gram: np.ndarray) -> np.ndarray:
    """The tableau that every pixel starts from, with its columns free, as most of them end."""
    cells = gram.copy()
    for pivot in range(len(cells)):
        if (diagonal := cells[pivot, pivot]) > _APART:
            line = cells[pivot].copy()
            line[pivot] = -1
            cells[pivot] = cells[:, pivot] = 0
            cells -= np.outer(line, line) / diagonal
    return cells
