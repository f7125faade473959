"""The mean of each 2 x 2 pixels. It has no twin: the trip to a GPU would take longer."""

import math
from typing import Any

import numba
import numpy as np

from xrfmap.grid import ceil_div
from xrfmap.kernels.caching import cached_with


def halved(planes: np.ndarray) -> np.ndarray:
    """Of (plane, y, x), in the same dtype. NaN is left out, and integers are rounded to even."""
    count, ny, nx = planes.shape
    means = np.empty((count, ceil_div(ny, 2), ceil_div(nx, 2)), planes.dtype)
    if planes.dtype.kind == "f":
        _of_floats(planes, planes.dtype.type(0.25), means)
    else:
        # The largest 64-bit integers round up to a float that would wrap.
        most = int(np.iinfo(planes.dtype).max)
        _of_integers(planes, math.nextafter(most, 0) if float(most) > most else float(most), means)
    return means


@cached_with([], error_model="numpy")
def _of_floats(planes: Any, quarter: Any, means: Any) -> None:
    for plane, y in np.ndindex(means.shape[:2]):
        top, bottom = _rows(planes[plane], y)
        for x in range(means.shape[2]):
            left, right = 2 * x, min(2 * x + 1, len(top) - 1)
            first, first_share = _column(top[left], bottom[left], quarter)
            second, second_share = _column(top[right], bottom[right], quarter)
            means[plane, y, x] = (first + second) / (first_share + second_share)


@numba.njit(inline="always")
def _column(upper: Any, lower: Any, quarter: Any) -> Any:
    """The sum of the numbers' quarters, which cannot overflow, and of their weights."""
    zero = quarter - quarter
    total = (upper if upper == upper else zero) * quarter
    total += (lower if lower == lower else zero) * quarter
    return total, (quarter if upper == upper else zero) + (quarter if lower == lower else zero)


@cached_with([])
def _of_integers(planes: Any, most: float, means: Any) -> None:
    for plane, y in np.ndindex(means.shape[:2]):
        top, bottom = _rows(planes[plane], y)
        for x in range(means.shape[2]):
            left, right = 2 * x, min(2 * x + 1, len(top) - 1)
            first = np.float64(top[left]) + np.float64(bottom[left])
            second = np.float64(top[right]) + np.float64(bottom[right])
            means[plane, y, x] = min(np.rint((first + second) / 4), most)


@numba.njit(inline="always")
def _rows(image: Any, y: int) -> Any:
    """A repeated last row or column leaves the mean as it is."""
    return image[2 * y], image[min(2 * y + 1, len(image) - 1)]
