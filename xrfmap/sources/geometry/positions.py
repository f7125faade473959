"""Derive a map's y and x coordinates from the motor positions of its pixels."""

import warnings

import numpy as np

from xrfmap.formats.motors import POINTS_INSPECTED
from xrfmap.grid import Window
from xrfmap.sources.geometry.placement import Placement

_LINES_SAMPLED = 16
_MOST_POINTS_READ_WHOLE = 2**16


def first_rows(position: Placement, count: int = _LINES_SAMPLED) -> np.ndarray:
    """Read a motor's positions in up to `count` rows at the top of the map."""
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
    """Read a motor's positions in a window; NaN where a pixel was not measured."""
    values = np.empty((1, *window.shape))
    measured = position.read(window, values)
    return values[0] if measured is None else np.where(measured, values[0], np.nan)


def span(values: np.ndarray) -> float:
    """The range of the finite values, or 0 if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.ptp(finite)) if len(finite) else 0.0


def as_coordinate(values: np.ndarray) -> np.ndarray | None:
    """Return `values` with the gaps filled in even steps, or None unless they run one way."""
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
