"""Read beam energies and calibrations from stored values that may be in keV or in eV."""

from typing import Any

import numpy as np

from xrfmap.fields import Calibration
from xrfmap.lengths import metres, unit_named
from xrfmap.physics.units import HIGHEST_KEV, kev_per
from xrfmap.readers.attributes import number
from xrfmap.readers.limits import MAX_CHANNELS

# No channel is this wide, so a larger gain is in eV.
_WIDEST_CHANNEL_KEV = 0.5
_HC_KEV_METRES = 12.398419843e-10


def beam_energy(value: object, units: str = "") -> float | None:
    """The beam's energy in keV, from a value in keV or eV; None unless that is above 0."""
    if (energy := number(value)) is None or energy <= 0:
        return None
    # No beam for fluorescence is harder than 200 keV or softer than 200 eV.
    return energy / 1000 if units.casefold() == "ev" or energy > HIGHEST_KEV else energy


def beam_energy_from_wavelength(value: object, units: str) -> float | None:
    """The beam's energy in keV, from a wavelength; None unless the units are those of a length."""
    unit = unit_named("angstrom" if units == "A" else units)
    if not unit or (length := number(value)) is None or length <= 0:
        return None
    energy = float(f"{_HC_KEV_METRES / (length * metres(unit)):.7g}")
    return energy if energy <= HIGHEST_KEV else None


def calibration(*terms: object, units: str = "") -> Calibration | None:
    """The calibration from offset, gain and perhaps a quadratic term, in keV or eV; or None."""
    offset, gain, quadratic, *_ = (*map(number, terms), None, None, None)
    # (0, 1) is what programs write for "not calibrated".
    if offset is None or gain is None or gain <= 0 or (not units and (offset, gain) == (0, 1)):
        return None
    scale = kev_per(units) or (1e-3 if gain > _WIDEST_CHANNEL_KEV else 1.0)
    return Calibration(offset * scale, gain * scale, (quadratic or 0.0) * scale)


def first_channel(numbers: np.ndarray | None) -> int:
    """Where a list of consecutive channel numbers starts; 0 for any other values."""
    if numbers is None or numbers.ndim != 1 or len(numbers) < 2 or numbers.dtype.kind not in "iuf":
        return 0
    is_whole = 0 < numbers[0] < MAX_CHANNELS and numbers[0] % 1 == 0
    return int(numbers[0]) if is_whole and (np.diff(numbers) == 1).all() else 0


def cropped_at(first: int) -> dict[str, Any]:
    """The attributes of a cube whose channels start at `first`."""
    return {"first_channel": first} if first else {}


def calibration_from_axis(
    energies: np.ndarray | None, units: str, count: int | None = None
) -> Calibration | None:
    """The calibration that gives each channel these energies, or None if there is none.

    One energy more than the `count` of channels makes them the channels' edges.
    """
    if (
        energies is None
        or energies.ndim != 1
        or len(energies) < 3
        or energies.dtype.kind not in "iuf"
    ):
        return None
    steps = np.diff(energies.astype(np.float64))
    if not (np.isfinite(steps).all() and (steps > 0).all()):
        return None
    if not kev_per(units) and (units or (steps == 1).all()):
        return None
    channels = np.arange(len(energies)) - 0.5 * (len(energies) - 1 == count)
    for degree in (1, 2):
        terms = np.polynomial.polynomial.polyfit(channels, energies.astype(np.float64), degree)
        misfit = np.abs(np.polynomial.polynomial.polyval(channels, terms) - energies).max()
        if misfit < 0.01 * steps.mean():
            return calibration(
                *(float(f"{term:.12g}") for term in terms.round(14) + 0), units=units
            )
    return None
