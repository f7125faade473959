"""Transpose spectra of any dtype into float32 vectors that hold one channel of sixteen pixels."""

import numpy as np

from xrfmap.kernels.cpu._vectors import LANES, double, internal, item, load, store


@internal
def into_lanes(
    spectra: np.ndarray,
    valid: np.ndarray,
    first: int,
    lo: int,
    at: int,
    total: np.ndarray,
    square: np.ndarray,
    target: np.ndarray,
    offset: int,
) -> None:
    """Move LANES channels of LANES pixels into `target` (channel, lane), and add them to `total`.

    The pixels start at `first`, and the channels `at` beyond `lo`. An invalid pixel, and whatever
    lies beyond the last pixel or the end of `total`, is 0. `square` is scratch.
    """
    depth, whole, added = spectra.shape[1], at + LANES <= len(total), double(0.0)
    for row in range(LANES):
        start = (first + row) * depth + lo + at
        wanted = first + row < len(spectra) and valid[np.uint64(first + row)]
        if wanted and whole:
            values = load(spectra, start)
            store(square, row * LANES, values)
            added += values
        else:
            store(square, row * LANES, 0.0)
            for channel in range(len(total) - at if wanted else 0):
                square[row, channel] = item(spectra, start + channel)
                total[at + channel] += item(spectra, start + channel)
    if whole:
        store(total, at, load(total, at) + added)
    for channel in range(LANES):
        for row in range(LANES):
            place = np.uint64(offset + channel * target.shape[1] + row)
            target.flat[place] = item(square, row * LANES + channel)
