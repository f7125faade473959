"""What a file with one spectrum holds, in whichever format it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.formats import energies
from xrfmap.physics.groups import SYMBOLS
from xrfmap.physics.units import HIGHEST_KEV

MOST_CHANNELS = 1 << 17


@dataclass(frozen=True, eq=False)
class Measurement:
    """The `counts` as (detector, channel), and what the file says of them.

    Calibrations and times (in s) have an entry for each detector, or none at all. Calibrations
    count from the first value, which is the detector's `first_channel`.
    `tube` has a model's keys.
    """

    counts: np.ndarray
    calibrations: Sequence[Calibration | None] = ()
    live_times: Sequence[float] = ()
    real_times: Sequence[float] = ()
    incident_energy: float | None = None
    tube: dict[str, Any] | None = None
    first_channel: float = 0

    def __post_init__(self) -> None:
        first = self.first_channel
        if first % 1 or not 0 <= first <= MOST_CHANNELS - self.counts.shape[1]:
            raise InputError(f"its channels must be whole numbers between 0 and {MOST_CHANNELS}")


def calibration(terms: Sequence[float], units: str = "") -> Calibration | None:
    """The calibration of an offset, gain and quadratic term; None if it only counts channels."""
    if len(terms) < 2 or (terms[1] == 1 and units.casefold() != "ev"):
        return None
    return energies.calibration(*map(float, terms[:3]), units=units)


def tube(anode: Sequence[float], voltage: Sequence[float]) -> dict[str, Any] | None:
    """The tube with this atomic number and kV; None unless the file gives both."""
    if anode and voltage and 1 <= anode[0] <= len(SYMBOLS) and 0 < voltage[0] <= HIGHEST_KEV:
        return {"anode": SYMBOLS[int(anode[0]) - 1], "voltage": voltage[0]}
    return None
