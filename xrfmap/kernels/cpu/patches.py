"""The square patch of a map in which each component stands out most. It has no twin.

The patches of level n have sides of 2**n pixels and lie on the whole map's grid, so the result is
the same however the map is cut. `best` is (level, component, 3): the excess in standard
deviations, the excess, and its variance. The excess is a patch's sum less the `leaks` (component,
neighbour) of its neighbours' sums. A row of `unfinished` is a patch of which some pixels are still
to come: its level, row and column, its pixels so far, its sums, and their variances.
"""

from typing import Any

import numpy as np

from xrfmap.grid import Shape, Window
from xrfmap.kernels.caching import cached_with

# No patch below this many standard deviations is kept.
LEAST = 4.0
_HEAD = 4


def levels(map_shape: Shape) -> int:
    """The last level is one patch."""
    return (max(map_shape) - 1).bit_length() + 1


def of_piece(
    values: np.ndarray, sigma: np.ndarray, leaks: np.ndarray, core: Window, map_shape: Shape
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`best`, `unfinished`, and the piece's (2, component) sums and variances. NaN is left out."""
    best = np.zeros((levels(map_shape), len(leaks), 3))
    planes = (np.ascontiguousarray(stack, np.float32) for stack in (values, sigma))
    unfinished, sums = _of_piece(*planes, leaks, core.y0, core.x0, *map_shape, best)
    return best, unfinished, sums


def joined(
    best: np.ndarray, unfinished: np.ndarray, leaks: np.ndarray, map_shape: Shape, last: bool
) -> np.ndarray:
    """Add up the parts of each patch, and return the patches that are still unfinished.

    The others enter `best`. If these are the `last` parts, all do.
    """
    order = np.lexsort(unfinished[:, :3].T)
    return _joined(unfinished[order], leaks, *map_shape, last, best)


@cached_with([])
def _area(level: int, row: int, column: int, y0: int, y1: int, x0: int, x1: int) -> int:
    """How many of a patch's pixels lie in a window."""
    tall = min((row + 1) << level, y1) - max(row << level, y0)
    return tall * (min((column + 1) << level, x1) - max(column << level, x0))


@cached_with([])
def _consider(sums: Any, variance: float, own: int, leaks: Any, best: Any) -> None:
    deviation = np.sqrt(variance)
    excess, needed = np.float64(sums[own]), max(best[own, 0], LEAST) * deviation
    for other in range(len(sums)):
        if excess <= needed:
            return
        if np.isfinite(sums[other]):
            excess -= leaks[own, other] * abs(sums[other])
    if needed < excess < np.inf and deviation > 0:
        best[own, 0], best[own, 1], best[own, 2] = excess / deviation, excess, variance


@cached_with([])
def _search(sums: Any, spread: Any, squared: bool, whole: Any, leaks: Any, best: Any) -> None:
    """Consider the `whole` patches of a level. `spread` is their variance if it is `squared`."""
    for own in range(len(sums)):
        for y in range(sums.shape[1]):
            row, errors, needed = sums[own, y], spread[own, y], max(best[own, 0], LEAST) ** 2
            # This loop runs in vectors, and spares most rows the next.
            hopeful = 0
            for x in range(len(row)):
                value, error = np.float64(row[x]), np.float64(errors[x])
                hopeful += int(value * abs(value) > needed * (error if squared else error * error))
            for x in range(len(row) if hopeful else 0):
                value, error = np.float64(row[x]), np.float64(errors[x])
                variance = error if squared else error * error
                if value * abs(value) > needed * variance and whole[y, x]:
                    _consider(sums[:, y, x], variance, own, leaks, best)
                    needed = max(best[own, 0], LEAST) ** 2


@cached_with([])
def _halved(planes: Any, square: bool, top: int, left: int) -> Any:
    """Sums of 2 x 2 finite values or their squares; the first patch lacks `top` and `left`."""
    count, ny, nx = planes.shape
    sums = np.empty((count, (ny + top + 1) // 2, (nx + left + 1) // 2))
    line = np.empty(2 * sums.shape[2])
    inner = line[left : left + nx]
    for plane in range(count):
        for y in range(sums.shape[1]):
            line[:] = 0
            for source in range(max(2 * y - top, 0), min(2 * y - top + 2, ny)):
                row = planes[plane, source]
                for x in range(nx):
                    value = np.float64(row[x]) if abs(row[x]) < np.inf else 0.0
                    inner[x] += value * value if square else value
            out = sums[plane, y]
            for x in range(len(out)):
                out[x] = line[2 * x] + line[2 * x + 1]
    return sums


@cached_with([])
def _of_piece(
    values: Any, sigma: Any, leaks: Any, y0: int, x0: int, ny: int, nx: int, best: Any
) -> Any:
    count, y1, x1 = len(values), y0 + values.shape[1], x0 + values.shape[2]
    _search(values, sigma, False, np.ones(values.shape[1:], np.bool_), leaks, best[0])
    sums, variances = _halved(values, False, y0 & 1, x0 & 1), _halved(sigma, True, y0 & 1, x0 & 1)
    unfinished = np.empty((0, _HEAD + 2 * count))
    for level in range(1, len(best)):
        top, left = y0 >> level, x0 >> level
        whole = np.empty(sums.shape[1:], np.bool_)
        for y, x in np.ndindex(whole.shape):
            here = _area(level, top + y, left + x, y0, y1, x0, x1)
            whole[y, x] = here == _area(level, top + y, left + x, 0, ny, 0, nx)
        _search(sums, variances, True, whole, leaks, best[level])
        ys, xs = np.nonzero(~whole)
        rows = np.empty((len(ys), unfinished.shape[1]))
        for index in range(len(rows)):
            row, y, x = rows[index], ys[index], xs[index]
            row[0], row[1], row[2] = level, top + y, left + x
            row[3] = _area(level, top + y, left + x, y0, y1, x0, x1)
            for own in range(count):
                row[_HEAD + own], row[_HEAD + count + own] = sums[own, y, x], variances[own, y, x]
        unfinished = np.concatenate((unfinished, rows))
        sums = _halved(sums, False, top & 1, left & 1)
        variances = _halved(variances, False, top & 1, left & 1)
    return unfinished, np.concatenate((sums, variances)).reshape(2, count)


@cached_with([])
def _joined(rows: Any, leaks: Any, ny: int, nx: int, last: bool, best: Any) -> Any:
    count, kept = len(leaks), np.zeros(len(rows), np.bool_)
    for index in range(len(rows)):
        row, after = rows[index], rows[min(index + 1, len(rows) - 1)]
        level, y, x = int(row[0]), int(row[1]), int(row[2])
        if index + 1 < len(rows) and after[0] == level and after[1] == y and after[2] == x:
            for column in range(_HEAD - 1, len(row)):
                after[column] += row[column]
        elif last or row[3] == _area(level, y, x, 0, ny, 0, nx):
            for own in range(count):
                sums = row[_HEAD : _HEAD + count]
                _consider(sums, row[_HEAD + count + own], own, leaks, best[level])
        else:
            kept[index] = True
    return rows[kept]
