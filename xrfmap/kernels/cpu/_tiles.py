"""Feeds spectra of any dtype to a float32 kernel, a tile at a time.

Only the copy is compiled for each dtype, and a tile is still in the cache when it is fitted.
"""

import math
from collections.abc import Callable

import numpy as np

from xrfmap.kernels.cpu._vectors import LANES, compiled
from xrfmap.kernels.problems import Columns

CACHE_LINE = 64
_TILE_PIXELS = 128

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
    return -(-count // LANES) * LANES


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


def fit_tiles(
    fit_tile: Callable[[np.ndarray, int, np.ndarray], None],
    channels: tuple[int, int],
    rows: int,
    spectra: np.ndarray,
    valid: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Call `fit_tile(tile, pixels, out)` over `spectra`, and return the maps and the sum spectrum.

    `tile` is (pixel, channel), padded with 0 to whole vectors, and `out` is (row, pixel).
    """
    lo, hi = channels
    source, kept = uniform(spectra, valid)
    tile, out = aligned(_TILE_PIXELS, padded(hi - lo)), aligned(rows, _TILE_PIXELS)
    maps, total = np.empty((rows, len(spectra)), np.float32), np.zeros(hi - lo)
    for start in range(0, len(spectra), _TILE_PIXELS):
        pixels = min(_TILE_PIXELS, len(spectra) - start)
        copy_tile(source, kept, start, lo, tile, total)
        fit_tile(tile, pixels, out)
        maps[:, start : start + pixels] = out[:, :pixels]
    maps[:, ~kept] = np.nan
    return maps, total


@compiled
def copy_tile(
    spectra: np.ndarray, valid: np.ndarray, start: int, lo: int, tile: np.ndarray, total: np.ndarray
) -> None:
    """Fill `tile` with the pixels from `start` on, or 0 for invalid ones; add them to `total`."""
    for row in range(len(tile)):
        if start + row < len(spectra) and valid[start + row]:
            for channel in range(len(total)):
                value = spectra[start + row, np.uint64(lo + channel)]
                tile[row, channel] = value
                total[channel] += value
        else:
            for channel in range(len(total)):
                tile[row, channel] = 0
