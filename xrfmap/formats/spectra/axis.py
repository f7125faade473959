"""Check the channels or energies beside a spectrum's counts, and turn them into a calibration."""

import numpy as np
from numpy.polynomial import polynomial

from xrfmap.errors import InputError
from xrfmap.formats.spectra.measurement import Measurement, calibration

CHANNELS = "channels"
# Rounded energies take uneven steps all along; fewer than this share of them are gaps.
_ROUNDED_SHARE = 0.02
_SLACK = 0.05  # of a step


def placed(counts: np.ndarray, axis: np.ndarray, lines: np.ndarray, units: str) -> Measurement:
    """Return the (detector, channel) counts in order, with their first channel or calibration.

    `units` is "eV", "keV", CHANNELS, or empty if the file does not say. `lines` has the number of
    each row's line, for the error if a row is missing, repeated or out of place.
    """
    if len(axis) < 2:
        raise InputError("it has only one channel")
    if np.mean(np.sign(np.diff(axis))) < 0:
        counts, axis, lines = counts[..., ::-1], axis[::-1], lines[::-1]
    steps = np.diff(axis)
    if units == CHANNELS or (not units and np.median(steps) == 1):
        _refuse_steps(steps != 1, axis, lines)
        return Measurement(counts, first_channel=axis[0])
    usual, rounding = np.median(steps), _last_digit(axis[-max(len(axis) // 10, 10) :])
    is_odd = np.abs(steps - usual) > abs(usual) / 2
    if is_odd.mean() < _ROUNDED_SHARE or len(axis) < 1 / _ROUNDED_SHARE:
        _refuse_steps(is_odd | (steps <= 0), axis, lines)
    channels = np.arange(len(axis))
    for degree in (1, 2)[: len(axis) - 1]:
        terms = polynomial.polyfit(channels, axis, degree)
        misfit = np.abs(polynomial.polyval(channels, terms) - axis)
        if terms[1] > 0 and misfit.max() <= rounding / 2 + _SLACK * terms[1]:
            tidy = [float(f"{term:.12g}") for term in terms.round(13) + 0]
            return Measurement(counts, [calibration(tidy, units)] * len(counts))
    jumps = np.abs(steps - usual)
    raise _out_of_step(int(jumps.argmax()), axis, lines)


def _last_digit(values: np.ndarray) -> float:
    """The power of ten, at most 1, that the values were rounded to."""
    units = (10.0**-digits for digits in range(8))
    return next((u for u in units if np.allclose(values / u, np.round(values / u), 0, 1e-4)), 0.0)


def _refuse_steps(is_wrong: np.ndarray, axis: np.ndarray, lines: np.ndarray) -> None:
    if is_wrong.any():
        raise _out_of_step(int(is_wrong.argmax()), axis, lines)


def _out_of_step(step: int, axis: np.ndarray, lines: np.ndarray) -> InputError:
    return InputError(
        f"line {lines[step + 1]}: {axis[step + 1]:g} follows {axis[step]:g}, so the channels or "
        "energies do not rise in even steps; give each channel one row, with 0 if it has no counts"
    )
