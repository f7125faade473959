"""What motor positions tell: the shape of a scan, whether it snakes, and its coordinates."""

import warnings

import numpy as np

from xrfmap.grid import Window
from xrfmap.io.placement import Placement

# Enough points to see several rows of any real scan.
POINTS_INSPECTED = 2**21
_LINES_SAMPLED = 16
_MOST_POINTS_READ_WHOLE = 2**16


def row_length(first: np.ndarray, second: np.ndarray) -> int | None:
    """The points in a row of a raster, from the positions of its two motors in either order."""
    for slow, fast in ((first, second), (second, first)):
        if (length := _first_turn(fast)) and _is_raster(slow, fast, length):
            return length
    return None


def _first_turn(fast: np.ndarray) -> int | None:
    steps = np.diff(fast)
    if len(steps) < 2 or not np.isfinite(steps).all():
        return None
    typical = np.percentile(np.abs(steps), 50, method="higher")
    # With two points a row, the usual step is the way back or, in a snake, no move at all.
    onward = steps * np.sign(steps[0]) > typical / 2
    return int(np.argmin(onward)) + 1 if onward[0] and not onward.all() else None


def _is_raster(slow: np.ndarray, fast: np.ndarray, length: int) -> bool:
    row, column = np.divmod(np.arange(len(fast)), length)
    if turns_back(fast, length):
        column = np.where(row % 2, length - 1 - column, column)
    step = abs(fast[length - 1] - fast[0]) / (length - 1)
    if np.abs(fast - fast[column]).max() > 0.75 * step:
        return False
    heights = np.bincount(row, slow) / np.bincount(row)
    rises = np.diff(heights)
    steady = (rises > 0).all() or (rises < 0).all()
    return bool(steady and np.abs(slow - heights[row]).max() <= np.abs(rises).min())


def turns_back(position: np.ndarray, length: int) -> bool:
    """Whether a motor sweeps each row of `length` points the opposite way to the one before."""
    starts = np.arange(0, len(position) - 1, length)
    if length < 2 or len(starts) < 2:
        return False
    ends = np.minimum(starts + length, len(position)) - 1
    travel = (position[ends] - position[starts]) * np.where(np.arange(len(starts)) % 2, -1, 1)
    sweeps = abs(travel[0]) > np.ptp(position) / 2
    return bool(sweeps and (travel * travel[0] > 0).all())


def first_rows(position: Placement, count: int = _LINES_SAMPLED) -> np.ndarray:
    ny, nx = position.raster.shape
    return positions_in(position, Window(0, min(count, ny, max(POINTS_INSPECTED // nx, 1)), 0, nx))


def profile(position: Placement, dim: str) -> np.ndarray:
    """The typical position of each row (`dim` y) or column (x); NaN where none was measured."""
    ny, nx = position.raster.shape
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        if dim == "x":
            # Odd rows of a snake lag the other way, and some files leave them reversed.
            return np.nanmedian(first_rows(position)[::2], axis=0)
        central = min(max(POINTS_INSPECTED // ny, 1), _LINES_SAMPLED, nx)
        width = nx if ny * nx <= _MOST_POINTS_READ_WHOLE else central
        x0 = (nx - width) // 2
        return np.nanmedian(positions_in(position, Window(0, ny, x0, x0 + width)), axis=1)


def positions_in(position: Placement, window: Window) -> np.ndarray:
    values = np.empty((1, *window.shape))
    measured = position.read(window, values)
    return values[0] if measured is None else np.where(measured, values[0], np.nan)


def span(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.ptp(finite)) if len(finite) else 0.0


def as_coordinate(values: np.ndarray) -> np.ndarray | None:
    """`values` if they run one way, continued in even steps over rows that were never reached."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) < min(len(values), 2):
        return None
    if len(known) < len(values):
        step = (values[known[-1]] - values[known[0]]) / (known[-1] - known[0])
        index = np.arange(len(values))
        beyond = index - np.clip(index, known[0], known[-1])
        values = np.interp(index, known, values[known]) + step * beyond
    steps = np.diff(values)
    return values if (steps > 0).all() or (steps < 0).all() else None
