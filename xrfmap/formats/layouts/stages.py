"""Give positions the unit that a layout implies but does not write down."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from xrfmap.formats.description import Scaler
from xrfmap.formats.layouts.quantities import first_values

Positions = tuple[Scaler | None, Scaler | None]

_NO_TRANSLATION = re.compile(r"theta|omega|phi|chi|rot|angle|tilt|energy|(\b|_)t?th(\b|_)")
# No sample stage travels this far, so such positions are in some smaller unit.
_MOST_MILLIMETRES = 1000


def in_unit(unit: str, positions: Positions, motors: Sequence[str] = ("", "")) -> Positions:
    """Give `unit` to the positions that state none, if their motor's name suits a length."""
    values = (first_values(each.arrays[0]) for each in positions if each)
    if unit == "mm" and any((np.abs(each) >= _MOST_MILLIMETRES).any() for each in values):
        return positions
    slow, fast = (
        dataclasses.replace(each, units=unit)
        if each and not each.units and not _NO_TRANSLATION.search(motor.casefold())
        else each
        for each, motor in zip(positions, motors, strict=True)
    )
    return slow, fast
