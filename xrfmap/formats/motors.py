"""Find a raster's row length, and whether it snakes, from lists of motor positions."""

import numpy as np

# Enough points to see several rows of any real scan.
POINTS_INSPECTED = 2**21
_MOST_UNKNOWN_STEPS = 16


def row_length(first: np.ndarray, second: np.ndarray) -> int | None:
    """The number of points in a raster's row, from its two motors' positions in either order.

    Positions may be NaN, and both may be 0 from where the scan was stopped.
    """
    first, second = until_stopped([first, second])
    for slow, fast in ((first, second), (second, first)):
        for length in _first_turns(fast):
            if _is_raster(slow, fast, length):
                return length
    return None


def until_stopped(tracks: list[np.ndarray]) -> list[np.ndarray]:
    """The motors' positions without the end in which all of them are 0, and with no infinity."""
    written = np.flatnonzero(np.nan_to_num(tracks).any(axis=0))
    # A single (0, 0) at the end may be the raster's corner.
    count = written[-1] + 1 if len(written) and written[-1] + 2 < len(tracks[0]) else None
    return [np.where(np.isfinite(each), each, np.nan)[:count] for each in tracks]


def _first_turns(fast: np.ndarray) -> list[int]:
    """The numbers of points after which the fast motor may first stop or turn back."""
    steps = np.diff(fast)
    known = steps[~np.isnan(steps)]
    if len(known) < 2:
        return []
    typical = np.percentile(np.abs(known), 50, method="higher")
    # With two points a row, the usual step is the way back or, in a snake, no move at all.
    onward = steps * np.sign(known[0]) > typical / 2
    turns = np.flatnonzero(~onward & ~np.isnan(steps))
    unknown = np.flatnonzero(np.isnan(steps[: turns[0] if len(turns) else None]))
    return [int(at) + 1 for at in (*unknown[:_MOST_UNKNOWN_STEPS], *turns[:1]) if at]


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The mean of each group's known values, or NaN."""
    with np.errstate(invalid="ignore"):
        return np.bincount(groups, np.nan_to_num(values)) / np.bincount(groups, ~np.isnan(values))


def _is_raster(slow: np.ndarray, fast: np.ndarray, length: int) -> bool:
    row, column = np.divmod(np.arange(len(fast)), length)
    if turns_back(fast, length):
        column = np.where(row % 2, length - 1 - column, column)
    across = np.where(np.isnan(fast[:length]), _means(fast, column), fast[:length])
    heights = _means(slow, row)
    rises = np.diff(heights[~np.isnan(heights)])
    if not len(rises):
        return False
    step = (np.nanmax(across) - np.nanmin(across)) / (length - 1)
    return bool(
        ((rises > 0).all() or (rises < 0).all())
        and not (np.abs(fast - across[column]) > 0.75 * step).any()
        and not (np.abs(slow - heights[row]) > np.abs(rises).min()).any()
    )


def turns_back(position: np.ndarray, length: int) -> bool:
    """Whether a motor sweeps each row of `length` points the opposite way to the one before.

    Positions that are NaN, or 0 from some point to the end, are left out.
    """
    written = np.trim_zeros(position, "b")
    if len(position) - len(written) > 1 and turns_back(written, length):
        return True
    known = np.flatnonzero(np.isfinite(position))
    if length < 2 or not len(known):
        return False
    rows, starts = np.unique(known // length, return_index=True)
    ends = np.append(starts[1:], len(known)) - 1
    travel = (position[known[ends]] - position[known[starts]]) * np.where(rows % 2, -1, 1)
    fullest = travel[np.argmax(ends - starts)]
    if known[-1] == length and known[0] == 0 and len(known) > 2:
        # The second row has only its first point, which a snake takes where the first row ended.
        begin, end, turn = position[known[[0, -2, -1]]]
        return bool(abs(turn - end) < abs(end - begin) / (2 * length))
    rows, travel = rows[ends > starts], travel[ends > starts]
    if len(set(rows % 2)) < 2:
        return False
    sweeps = abs(fullest) > np.ptp(position[known]) / 2
    return bool(sweeps and (travel * fullest > 0).all())
