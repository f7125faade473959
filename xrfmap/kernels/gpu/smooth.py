"""Separable filters, through CuPy's port of scipy."""

import cupy
import numpy as np
from cupyx.scipy import ndimage

from xrfmap.kernels.device import Array
from xrfmap.kernels.edges import Mode


def correlate(values: Array, weights: dict[int, np.ndarray], mode: Mode, cval: float) -> Array:
    """Filter float `values` along each axis in `weights`, which holds host arrays."""
    for axis, line in weights.items():
        values = ndimage.correlate1d(values, cupy.asarray(line), axis, mode=mode, cval=cval)
    return values
