"""Arrays laid out for vectors: aligned, and padded to whole ones."""

import math

import numpy as np

from xrfmap.grid import rounded_up
from xrfmap.kernels.cpu._vectors import LANES
from xrfmap.kernels.problems import Columns

CACHE_LINE = 64

# Values (column, channel) with rows of whole vectors, and each column's span in whole vectors.
Matrix = tuple[np.ndarray, np.ndarray]


def aligned(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def padded(count: int) -> int:
    """`count` rounded up to whole vectors."""
    return rounded_up(count, LANES)


def in_vectors(columns: Columns) -> Matrix:
    size, channels = columns.values.shape
    values = aligned(size, padded(channels))
    values[:, :channels] = columns.values
    return values, (columns.spans.astype(np.int64) + np.array([0, LANES - 1])) // LANES * LANES


def uniform(spectra: np.ndarray, valid: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The input in the one form that is compiled for: numba tells read-only arrays apart."""
    source = np.ascontiguousarray(spectra).view()
    source.flags.writeable = False
    return source, np.ones(len(spectra), bool) if valid is None else np.array(valid)
