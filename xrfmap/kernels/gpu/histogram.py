"""Count values into evenly spaced bins, as `kernels.cpu.histogram` documents."""

import cupy
import numpy as np

from xrfmap.grid import ceil_div
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import cuda

_THREADS = 256
_VALUES_A_THREAD = 64


def histogram(values: Array, valid: Array | None, edges: np.ndarray) -> Array:
    lines, pixels, depth = values.shape
    counts = cupy.zeros((lines, edges.shape[1] - 1), np.int64)
    blocks = ceil_div(pixels * depth, _THREADS * _VALUES_A_THREAD)
    mask = 0 if valid is None else valid
    cuda.kernel("histogram", "histogram", T=values.dtype)(
        (lines * blocks,),
        (_THREADS,),
        (values, pixels * depth, depth, mask, cupy.asarray(edges), counts.shape[1], blocks, counts),
    )
    return counts
