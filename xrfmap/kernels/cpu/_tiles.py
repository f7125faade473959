"""Feeds spectra of any dtype to a float32 kernel, a tile at a time.

Only the copy is compiled for each dtype, and a tile is still in the cache when it is fitted.
"""

from collections.abc import Callable

import numpy as np

from xrfmap.kernels.cpu._vectors import LANES, compiled

_CACHE_LINE = 64
_TILE_PIXELS = 128


def aligned(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def padded(count: int) -> int:
    """`count` rounded up to whole vectors."""
    return -(-count // LANES) * LANES


def fit_tiles(
    fit_tile: Callable[[np.ndarray, int, np.ndarray], None],
    channels: tuple[int, int],
    rows: int,
    spectra: np.ndarray,
    valid: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Call `fit_tile(tile, pixels, out)` over `spectra`, and return the maps and the sum spectrum.

    `tile` is (pixel, channel), padded with 0 to whole vectors, and `out` is (row, pixel). Both
    always have the same shape, so that a spectrum meets the same arithmetic wherever it lies.
    """
    lo, hi = channels
    kept = np.ones(len(spectra), bool) if valid is None else np.array(valid)
    source = np.ascontiguousarray(spectra).view()
    # numba would compile once for writable arrays and again for read-only ones.
    source.flags.writeable = False
    tile, out = aligned(_TILE_PIXELS, padded(hi - lo)), aligned(rows, _TILE_PIXELS)
    maps, total = np.empty((rows, len(spectra)), np.float32), np.zeros(hi - lo)
    for start in range(0, len(spectra), _TILE_PIXELS):
        part = slice(start, start + _TILE_PIXELS)
        pixels = len(kept[part])
        _copy(source[part], kept[part], lo, tile, total)
        fit_tile(tile, pixels, out)
        maps[:, part] = out[:, :pixels]
    maps[:, ~kept] = np.nan
    return maps, total


@compiled
def _copy(
    spectra: np.ndarray, valid: np.ndarray, lo: int, tile: np.ndarray, total: np.ndarray
) -> None:
    for pixel in range(len(spectra)):
        source, target = spectra[pixel, lo:], tile[pixel]
        if valid[pixel]:
            for channel in range(len(total)):
                target[channel] = source[channel]
                total[channel] += source[channel]
        else:
            for channel in range(len(total)):
                target[channel] = 0
