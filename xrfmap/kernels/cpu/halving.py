"""Average each 2 x 2 pixels, for pyramids. CPU only: the copy to a GPU would take longer."""

from typing import Any

import numpy as np

from xrfmap.kernels.caching import cached_with


def halved(planes: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
    """The means of each 2 x 2 pixels of (plane, y, x), in the same dtype.

    `corner` is the first pixel's place in the map.
    NaN is left out. Integers are rounded up with a chance equal to their fraction, which keeps
    the mean. The draw depends on the pixel's place alone, so it is the same whatever the blocks.
    """
    count, ny, nx = planes.shape
    if ny % 2 or nx % 2:
        # A repeated last row or column leaves the mean as it is.
        planes = np.pad(planes, [(0, 0), (0, ny % 2), (0, nx % 2)], mode="edge")
    rows = np.ascontiguousarray(planes).reshape(-1, planes.shape[2])
    means = np.empty((len(rows) // 2, rows.shape[1] // 2), rows.dtype)
    if rows.dtype.kind == "f":
        _of_floats(rows, rows.dtype.type(0.25), means)
    else:
        _of_integers(rows, (ny + 1) // 2, corner[0] // 2, corner[1] // 2, means)
    return means.reshape(count, -1, means.shape[1])


@cached_with([])
def _of_floats(rows: Any, quarter: Any, means: Any) -> None:
    """Average floats by adding quarters, which cannot overflow. The first loop is vectorised."""
    for y in range(len(means)):
        top, bottom, row = rows[2 * y], rows[2 * y + 1], means[y]
        for x in range(len(row)):
            left = top[2 * x] * quarter + bottom[2 * x] * quarter
            row[x] = left + (top[2 * x + 1] * quarter + bottom[2 * x + 1] * quarter)
        for x in range(len(row)):
            if np.isnan(row[x]):
                total, known = 0.0, 0
                for value in (top[2 * x], bottom[2 * x], top[2 * x + 1], bottom[2 * x + 1]):
                    if not np.isnan(value):
                        total, known = total + value * quarter, known + 1
                row[x] = total / known * 4 if known else np.nan


@cached_with([])
def _of_integers(rows: Any, height: int, y0: int, x0: int, means: Any) -> None:
    """Average integers exactly and without overflow, by summing quarters and remainders apart."""
    draws = np.empty(means.shape[1], np.uint8)
    for y in range(height):
        _draw(y0 + y, x0, draws)
        for line in range(y, len(means), height):
            top, bottom, row = rows[2 * line], rows[2 * line + 1], means[line]
            for x in range(len(row)):
                a, b, c, d = top[2 * x], top[2 * x + 1], bottom[2 * x], bottom[2 * x + 1]
                left_over = np.uint8(a & 3) + np.uint8(b & 3) + np.uint8(c & 3) + np.uint8(d & 3)
                row[x] = (a >> 2) + (b >> 2) + (c >> 2) + (d >> 2) + ((left_over + draws[x]) >> 2)


@cached_with([])
def _draw(y: int, x0: int, draws: Any) -> None:
    """Fill `draws` with a number from 0 to 3 for each pixel of a row, by a hash of its place."""
    for x in range(len(draws)):
        mixed = np.uint32(np.uint32(y * 0x2545F491 + x0 + x) * np.uint32(0x9E3779B1))
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> 16)) * np.uint32(0x85EBCA6B))
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> 13)) * np.uint32(0xC2B2AE35))
        draws[x] = mixed >> 30
