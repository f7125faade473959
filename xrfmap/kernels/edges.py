"""Extend an image beyond its edges, in scipy.ndimage's modes."""

from typing import Literal

import numpy as np

Mode = Literal["nearest", "reflect", "mirror", "constant"]


def extended(start: int, stop: int, length: int, mode: Mode) -> np.ndarray:
    """The index that stands for each of start..stop on an axis of `length`; -1 for a constant."""
    at = np.arange(start, stop)
    if mode == "constant":
        return np.where((at >= 0) & (at < length), at, -1)
    if mode == "nearest" or length == 1:
        return at.clip(0, length - 1)
    period = 2 * length if mode == "reflect" else 2 * length - 2
    at %= period
    return np.where(at < length, at, period - at - (mode == "reflect"))
