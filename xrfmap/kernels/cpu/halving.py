"""The mean of each 2 x 2 pixels. It has no twin: the trip to a GPU would take longer."""

import math
from typing import Any

import numpy as np

from xrfmap.kernels.caching import cached_with


def halved(planes: np.ndarray) -> np.ndarray:
    """Of (plane, y, x), in the same dtype. NaN is left out, and integers are rounded to even."""
    count, ny, nx = planes.shape
    if ny % 2 or nx % 2:
        # A repeated last row or column leaves the mean as it is.
        planes = np.pad(planes, [(0, 0), (0, ny % 2), (0, nx % 2)], mode="edge")
    rows = np.ascontiguousarray(planes).reshape(-1, planes.shape[2])
    means = np.empty((len(rows) // 2, rows.shape[1] // 2), rows.dtype)
    if rows.dtype.kind == "f":
        _of_floats(rows, rows.dtype.type(0.25), means)
    else:
        # The largest 64-bit integers round up to a float that would wrap.
        most = int(np.iinfo(rows.dtype).max)
        _of_integers(rows, math.nextafter(most, 0) if float(most) > most else float(most), means)
    return means.reshape(count, -1, means.shape[1])


@cached_with([])
def _of_floats(rows: Any, quarter: Any, means: Any) -> None:
    """Quarters cannot overflow. The first loop is the one that runs in vectors."""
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
def _of_integers(rows: Any, most: float, means: Any) -> None:
    for y in range(len(means)):
        top, bottom, row = rows[2 * y], rows[2 * y + 1], means[y]
        for x in range(len(row)):
            left = np.float64(top[2 * x]) + np.float64(bottom[2 * x])
            right = np.float64(top[2 * x + 1]) + np.float64(bottom[2 * x + 1])
            row[x] = min(np.rint((left + right) / 4), most)
