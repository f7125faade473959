"""Find a raster's row length, and whether it snakes, from lists of motor positions."""

import numpy as np

# Enough points to see several rows of any real scan.
POINTS_INSPECTED = 2**21


def row_length(first: np.ndarray, second: np.ndarray) -> int | None:
    """The number of points in a raster's row, from its two motors' positions in either order."""
    for slow, fast in ((first, second), (second, first)):
        if (length := _first_turn(fast)) and _is_raster(slow, fast, length):
            return length
    return None


def _first_turn(fast: np.ndarray) -> int | None:
    """The number of points before the fast motor first stops or turns back."""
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
