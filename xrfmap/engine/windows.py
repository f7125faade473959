"""Read one window of a source into new memory."""

import numpy as np

from xrfmap.grid import Window
from xrfmap.sources.base import Source


def read_window(source: Source, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values, detectors first, and which pixels were measured."""
    values = np.empty(source.buffer_shape(window), source.field.dtype)
    return values, source.read(window, values)


def read_mask(mask: Source, window: Window) -> np.ndarray:
    values, measured = read_window(mask, window)
    keep = values[0] > 0
    return keep if measured is None else keep & measured


def read_scaler(scaler: Source, window: Window) -> np.ndarray:
    values, measured = read_window(scaler, window)
    values = values.astype(np.float64, copy=False)
    return values if measured is None else np.where(measured, values, np.nan)
