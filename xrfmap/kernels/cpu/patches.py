"""Find the square patch of a map in which each component stands out most. CPU only.

The patches of level n have sides of 2**n pixels and lie on the whole map's grid, so the result is
the same however the map is cut. `best` is (level, component, 3): the excess in standard
deviations, the excess, and its variance. The excess is a patch's sum less the float32 `leaks`
(component, neighbour) of its neighbours' sums. A row of `unfinished` is a patch of which some
pixels are still to come: its level, row and column, its pixels so far, its sums and variances.
"""

from typing import Any

import numpy as np

from xrfmap.grid import Shape, Window
from xrfmap.kernels.caching import cached_with

# No patch below this many standard deviations is kept.
LEAST = 4.0
_HEAD = 4


def levels(map_shape: Shape) -> int:
    """The number of levels of patches, up to the one at which a single patch covers the map."""
    return (max(map_shape) - 1).bit_length() + 1


def of_piece(
    values: np.ndarray, sigma: np.ndarray, leaks: np.ndarray, core: Window, map_shape: Shape
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Search one piece, leaving out NaN.

    Returns `best`, `unfinished`, and the piece's (2, component) sums and variances.
    """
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


@cached_with([], inline="always")
def _area(level: int, row: int, column: int, y0: int, y1: int, x0: int, x1: int) -> int:
    """How many of a patch's pixels lie in a window."""
    tall = min((row + 1) << level, y1) - max(row << level, y0)
    return tall * (min((column + 1) << level, x1) - max(column << level, x0))


@cached_with([], fastmath={"contract"})
def _search(sums: Any, spread: Any, squared: bool, whole: Any, leaks: Any, best: Any) -> None:
    """Update `best` from a level's `whole` patches. `spread` is σ, or the variance if `squared`."""
    count, ny, nx = sums.shape
    excess, sizes = np.empty(nx, np.float32), np.zeros((count + 3, nx), np.float32)
    factors = np.zeros(count + 3, np.float32)
    for y in range(ny):
        for own in range(count):
            row, size = sums[own, y], sizes[own]
            for x in range(nx):
                size[x] = abs(_finite(row[x]))
        for own in range(count):
            row, errors, needed = sums[own, y], spread[own, y], max(best[own, 0], LEAST)
            # These loops run in vectors, and spare most rows the last one.
            if not _any_above(row, errors, squared, needed):
                continue
            for x in range(nx):
                excess[x] = row[x]
            for other in range(count):
                factors[other] = leaks[own, other]
            for i in range(0, count, 4):
                a, b, c, d = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
                p, q, r, s = sizes[i], sizes[i + 1], sizes[i + 2], sizes[i + 3]
                for x in range(nx):
                    excess[x] -= a * p[x] + b * q[x] + c * r[x] + d * s[x]
            if not _any_above(excess, errors, squared, needed):
                continue
            for x in range(len(row)):
                variance = np.float64(errors[x]) * (1 if squared else errors[x])
                if whole[y, x] and variance > 0 and needed < excess[x] / variance**0.5 < np.inf:
                    needed = excess[x] / variance**0.5
                    best[own, 0], best[own, 1], best[own, 2] = needed, excess[x], variance


@cached_with([], inline="always")
def _finite(value: Any) -> Any:
    return value if abs(value) < np.float32(np.inf) else np.float32(0)


@cached_with([], inline="always")
def _any_above(row: Any, errors: Any, squared: bool, deviations: float) -> bool:
    found, inverse = False, np.float32(1 / deviations)
    for x in range(len(row)):
        value = row[x] * inverse
        found |= (value * abs(value) if squared else value) > errors[x]
    return found


@cached_with([])
def _halved(planes: Any, square: bool, top: int, left: int) -> Any:
    """Sum each 2 x 2 finite values, or their squares.

    The first patch lacks `top` rows and `left` columns.
    """
    count, ny, nx = planes.shape
    sums = np.empty((count, (ny + top + 1) // 2, (nx + left + 1) // 2), np.float32)
    line, none = np.zeros(2 * sums.shape[2], np.float32), np.zeros(nx, np.float32)
    inner = line[left : left + nx]
    for plane in range(count):
        for y in range(sums.shape[1]):
            first = planes[plane, 2 * y - top] if 2 * y >= top else none
            second = planes[plane, 2 * y - top + 1] if 2 * y - top + 1 < ny else none
            for x in range(nx):
                a, b = _finite(first[x]), _finite(second[x])
                inner[x] = a * a + b * b if square else a + b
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
    return unfinished, np.concatenate((sums, variances)).astype(np.float64).reshape(2, count)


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
            both = row[_HEAD:].astype(np.float32).reshape(2, count, 1, 1)
            _search(both[0], both[1], True, np.ones((1, 1), np.bool_), leaks, best[level])
        else:
            kept[index] = True
    return rows[kept]
