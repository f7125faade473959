"""Measure how a scaler varies from pixel to pixel, by itself and with another."""

from dataclasses import dataclass

import numpy as np

# The standard error below which a slope tells 0 from 1.
CLEAR_ERROR = 0.2
_FEWEST_PAIRS = 6


@dataclass(frozen=True)
class Slope:
    """A fitted slope and its standard error, which is infinite if there were too few points."""

    value: float = 0.0
    error: float = np.inf

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> "Slope":
        """Fit y = slope * x, with outliers clipped to a slope of about 3."""
        known = np.isfinite(x) & np.isfinite(y) & (x != 0)
        if np.count_nonzero(known) < _FEWEST_PAIRS:
            return cls()
        x, y = x[known], y[known]
        bound = 3 * np.abs(x) + 4 * np.median(np.abs(y))
        y = y.clip(-bound, bound)
        value = x @ y / (x @ x)
        return cls(value, np.linalg.norm(x * (y - value * x)) / (x @ x))


def log_mean(values: np.ndarray) -> np.ndarray:
    """The logarithm of a scaler's mean over the detectors, whatever its sign."""
    return np.log(np.abs(values.mean(axis=0)))


def differences(image: np.ndarray) -> np.ndarray:
    """The differences between neighbouring pixels along both axes, as one vector."""
    return np.concatenate([np.diff(image, axis=axis).ravel() for axis in (0, 1)])


def white_noise(image: np.ndarray) -> float:
    """The standard deviation of noise between neighbours, along the quieter axis."""
    steps = (np.abs(np.diff(image, axis=axis)) for axis in (0, 1))
    medians = [np.nanmedian(each) for each in steps if np.isfinite(each).any()]
    # 0.954 is the median of the difference between two normal deviates.
    return float(min(medians, default=0.0) / 0.954)


def varies(values: np.ndarray) -> bool:
    """Whether a (detector, y, x) scaler varies by more than 0.1 % in any detector."""
    return bool((np.nanmax(values, axis=(1, 2)) > 1.001 * np.nanmin(values, axis=(1, 2))).any())
