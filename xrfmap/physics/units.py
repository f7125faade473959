"""Numbers as people type them: `12`, `12000` and `12 keV` are one energy."""

import re
from typing import Any

from xrfmap.errors import InputError, unknown

HIGHEST_KEV = 200.0
ENERGY = {"keV": 1.0, "eV": 1e-3}
LENGTH = {"cm": 1.0, "mm": 0.1, "um": 1e-4, "µm": 1e-4, "nm": 1e-7}

_NUMBER_AND_UNIT = re.compile(r"\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*([^\W\d]+)\s*")


def converted(value: Any, units: dict[str, float]) -> float | None:
    """The value of text that ends in one of `units`; None for anything without a unit."""
    match = _NUMBER_AND_UNIT.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        return None
    factors = {name.casefold(): factor for name, factor in units.items()}
    if match[2].casefold() not in factors:
        raise InputError(unknown("unit", match[2], units))
    return _tidy(float(match[1]) * factors[match[2].casefold()])


def exceeds(value: Any, limit: float) -> bool:
    """Whether `value` is a bare number above `limit`."""
    try:
        return float(value) > limit
    except (TypeError, ValueError):
        return False


def kev(value: Any, in_ev: bool | None = None) -> Any:
    """An energy in keV. A bare number is in eV if `in_ev`, or else if it is too large for keV.

    What is not a number comes back as it is, for validation to name.
    """
    if (energy := converted(value, ENERGY)) is not None:
        return energy
    if in_ev is None:
        in_ev = exceeds(value, HIGHEST_KEV)
    return _tidy(float(value) / 1000) if in_ev and exceeds(value, -float("inf")) else value


def cm(value: Any) -> Any:
    """A length in cm."""
    length = converted(value, LENGTH)
    return value if length is None else length


def _tidy(value: float) -> float:
    # 10.168 eV must equal 0.010168 keV to the last bit, or a range could move by a channel.
    return float(f"{value:.15g}")
