"""Read energies and lengths as people type them: `12`, `12000` and `12 keV` are one energy."""

import re
from collections.abc import Callable
from typing import Any

from xrfmap.errors import InputError, unknown
from xrfmap.lengths import metres

HIGHEST_KEV = 200.0
_KEV = {"keV": 1.0, "eV": 1e-3}

_NUMBER_AND_UNIT = re.compile(r"\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*([^\W\d]+)\s*")


def kev_per(unit: str) -> float | None:
    """The keV in a unit of energy, in any letter case; None for any other text."""
    return next((size for name, size in _KEV.items() if name.casefold() == unit.casefold()), None)


def _required_kev_per(unit: str) -> float:
    if (size := kev_per(unit)) is None:
        raise InputError(unknown("unit", unit, _KEV))
    return size


def _converted(value: Any, size_of: Callable[[str], float]) -> float | None:
    """The number in text such as "12 keV" times the size of its unit; None if it has no unit."""
    match = _NUMBER_AND_UNIT.fullmatch(value) if isinstance(value, str) else None
    return None if match is None else _tidy(float(match[1]) * size_of(match[2]))


def exceeds(value: Any, limit: float) -> bool:
    """Whether `value` is a bare number above `limit`."""
    try:
        return float(value) > limit
    except (TypeError, ValueError):
        return False


def kev(value: Any, in_ev: bool | None = None) -> Any:
    """Convert an energy to keV. A bare number is in eV if `in_ev`, or if it is too large for keV.

    What is not a number comes back as it is, for validation to name.
    """
    if (energy := _converted(value, _required_kev_per)) is not None:
        return energy
    if in_ev is None:
        in_ev = exceeds(value, HIGHEST_KEV)
    return _tidy(float(value) / 1000) if in_ev and exceeds(value, -float("inf")) else value


def cm(value: Any) -> Any:
    """Convert text such as "25 um" to cm. Anything without a unit comes back as it is."""
    length = _converted(value, lambda unit: _tidy(100 * metres(unit)))
    return value if length is None else length


def _tidy(value: float) -> float:
    # 10.168 eV must equal 0.010168 keV to the last bit, or a range could move by a channel.
    return float(f"{value:.15g}")
