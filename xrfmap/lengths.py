"""Units of length, and the coordinates that the keys `pixel_size` and `position_unit` give."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import IMAGE, Coordinate
from xrfmap.grid import Shape

# Each unit's symbol, its length in metres, and its other spellings with the full name first.
# They are casefolded, which makes the micro sign a Greek mu.
_UNITS = {
    "m": (1.0, ("meter",)),
    "cm": (1e-2, ("centimeter",)),
    "mm": (1e-3, ("millimeter",)),
    "um": (1e-6, ("micrometer", "μm", "μ", "mum", "micron")),
    "nm": (1e-9, ("nanometer",)),
    "angstrom": (1e-10, ("angstrom", "å", "ångström")),
}
_SYMBOLS = {word: unit for unit, (_, words) in _UNITS.items() for word in (unit, *words)}
_LENGTH = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*([^\W\d_]*)")
_EXAMPLE = "write one length, such as 0.5 um, or those along y and x, such as 2 um x 0.5 um"
NO_POSITIONS = "`position_unit` has no effect, as the map has no positions; set `pixel_size`"


def unit_named(text: str) -> str | None:
    """The symbol of a unit of length in any spelling, such as "um"; None for any other text."""
    word = text.strip().casefold().replace("metre", "meter")
    return _SYMBOLS.get(word.removesuffix("s") if len(word) > 2 else word)


def parse_unit(text: str) -> str:
    """The symbol of a unit of length in any spelling. Raises InputError for any other text."""
    if (unit := unit_named(text)) is None:
        raise InputError(f"{text!r} is no unit of length; use one of {', '.join(_UNITS)}")
    return unit


def metres(unit: str) -> float:
    """The length in metres of a unit, in any spelling. Raises InputError if it is none."""
    return _UNITS[parse_unit(unit)][0]


def full_name(text: str) -> str | None:
    """The name that OME has for a unit of length, such as "micrometer"; None for other text."""
    return _UNITS[unit][1][0] if (unit := unit_named(text)) else None


def parse_pixel_size(value: object) -> tuple[str, str]:
    """Read a pixel's height and width, each as "0.5 um", or as "0.5" if no unit was typed."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d+[^\d.]*", value):
        raise InputError(f"the comma in {value!r} may be a decimal mark; {_EXAMPLE}")
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    parts = re.split(r"[,;xX×]|\s(?=[\d.])", re.sub(r"[\[\]()'\"]", "", text))
    matches = [_LENGTH.fullmatch(part.strip()) for part in parts if part.strip()]
    sides = [(float(match[1]), match[2] and parse_unit(match[2])) for match in matches if match]
    if len(sides) < len(matches) or len(sides) not in (1, 2):
        raise InputError(f"cannot read {text!r}; {_EXAMPLE}")
    if not all(0 < size < math.inf for size, _ in sides):
        raise InputError(f"each side must be above 0, unlike in {text!r}; {_EXAMPLE}")
    # In "2 x 0.5 um", the one unit is meant for both.
    shared = sides[0][1] or sides[-1][1]
    height, width = (
        f"{size:.12g} {unit or shared}".strip() for size, unit in (sides[0], sides[-1])
    )
    return height, width


def with_stated_scale(
    coords: Mapping[str, Coordinate],
    shape: Shape,
    pixel_size: tuple[str, str] | None,
    position_unit: str | None,
) -> dict[str, Coordinate]:
    """Return `coords` with the user's pixel size and unit applied to y and x."""
    stated = dict(coords)
    for dim, count, side in zip(IMAGE, shape, pixel_size or (None, None), strict=True):
        if side:
            size, _, unit = side.partition(" ")
            stated[dim] = Coordinate(
                dim, float(size) * np.arange(count), unit or position_unit or ""
            )
        elif position_unit and dim in coords:
            stated[dim] = replace(coords[dim], units=position_unit)
    return stated
