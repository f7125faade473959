"""The files of MAPS and XRF-Maps: `KEY: value` lines among comments in free text."""

import math
import re
from typing import Any

from xrfmap.errors import InputError
from xrfmap.physics import units
from xrfmap.physics.groups import parse_group
from xrfmap.physics.model import Resolution
from xrfmap.physics.shapes import PAIR_ENERGY, sigma

PROGRAM = "MAPS"

# A key has no spaces, which tells it from a comment such as "detector material: 0= Germanium".
_ENTRY = re.compile(r"^[ \t]*([A-Za-z][\w\[\]]*)[ \t]*:(.*)$", re.MULTILINE)
_EPSILON = 2.96
_CM_PER_MICRON = 1e-4
_COMPTON = {
    "angle": "COMPTON_ANGLE",
    "broadening": "COMPTON_FWHM_CORR",
    "step": "COMPTON_STEP",
    "tail": "COMPTON_F_TAIL",
    "tail_slope": "COMPTON_GAMMA",
    "high_tail": "COMPTON_HI_F_TAIL",
    "high_tail_slope": "COMPTON_HI_GAMMA",
}
_UNUSED = re.compile(
    r"(STEP|F_TAIL|GAMMA)_(LINEAR|QUADRATIC)|KB_F_TAIL_\w+|LINEAR_ESCAPE_FACTOR|AIRPATH"
)


def recognises(text: str) -> bool:
    return bool({"ELEMENTS_TO_FIT", "CAL_SLOPE_[E_LINEAR]"} & _entries(text).keys())


def _entries(text: str) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for key, value in _ENTRY.findall(text):
        entries.setdefault(key.upper(), []).append(value.strip())
    return entries


def _listed(entries: dict[str, list[str]], key: str) -> list[str]:
    words = (word.strip() for line in entries.get(key, []) for word in re.split("[,;]", line))
    return [word for word in words if word]


def _number(word: str, key: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise InputError(f"{key}: {word!r} is not a number") from None


def translate(text: str) -> tuple[dict[str, Any], list[str]]:
    entries = _entries(text)

    def number(key: str, default: float | None = None) -> float:
        # MAPS reads from top to bottom, so the last of a repeated key counts.
        if word := entries.get(key, [""])[-1]:
            return _number(word, key)
        if default is None:
            raise InputError(f"the key {key} is required in a MAPS override file")
        return default

    resolution = Resolution(
        noise=number("FWHM_OFFSET"), fano=number("FWHM_FANOPRIME") * _EPSILON / PAIR_ENERGY
    )
    beam = units.kev(number("COHERENT_SCT_ENERGY"))
    # MAPS's tail and step vary with energy, and ours do not: they agree at half the beam's.
    middle = max(beam, 1) / 2
    width = float(sigma(resolution, middle))
    shape = {"step": abs(number("STEP_OFFSET", 0)) * width * math.sqrt(2 * math.pi) / middle}
    if (tail := number("F_TAIL_OFFSET", 0)) and (gamma := number("GAMMA_OFFSET", 0)):
        shape |= {"tail": abs(tail), "tail_slope": abs(gamma) * width}

    crystal = "Si" if number("DETECTOR_MATERIAL", 1) else "Ge"
    sheets = (("Be", "BE_WINDOW_THICKNESS"), ("Ge", "GE_DEAD_LAYER"))
    # In Au_L_K, K is potassium and L a shell.
    piled = [re.split(r"_(?![LMlm](?:_|$))", n) for n in _listed(entries, "ELEMENTS_WITH_PILEUP")]
    keys = {
        "calibration": {
            "offset": number("CAL_OFFSET_[E_OFFSET]"),
            "gain": number("CAL_SLOPE_[E_LINEAR]"),
            "quadratic": number("CAL_QUAD_[E_QUADRATIC]", 0),
        },
        "resolution": resolution,
        "incident_energy": beam,
        "range": (number("MIN_ENERGY_TO_FIT", 1), number("MAX_ENERGY_TO_FIT", beam + 1)),
        "lines": _listed(entries, "ELEMENTS_TO_FIT"),
        "pileup": ["+".join(pile) for pile in piled],
        "shape": shape,
        "escape": number(f"{crystal.upper()}_ESCAPE_FACTOR", 0) or False,
        "compton": {ours: number(key) for ours, key in _COMPTON.items() if key in entries},
        "sensor": {
            "material": crystal,
            "thickness": number("DET_CHIP_THICKNESS", 0) * _CM_PER_MICRON or None,
        },
        "absorbers": [
            {"material": material, "thickness": number(key) * _CM_PER_MICRON}
            for material, key in sheets
            if number(key, 0) and material in ("Be", crystal)
        ],
        "background_width": number("SNIP_WIDTH", 0.5),
    }
    ignored = [key for key in entries if _UNUSED.fullmatch(key) and abs(number(key, 0)) > 1e-12]
    if branching := [key for key in entries if key.startswith("BRANCHING_")]:
        ignored.append(f"{', '.join(branching)} (they adjust MAPS's table of lines, not xraylib's)")
    return keys, ignored


def standard_contents(text: str) -> dict[str, float]:
    """The µg/cm² by line group that a maps_standardinfo.txt lists."""
    entries = _entries(text)
    if len(entries.get("ELEMENTS_IN_STANDARD", [])) != 1:
        raise InputError("expected one standard, with the keys ELEMENTS_IN_STANDARD and WEIGHT")
    names, weights = _listed(entries, "ELEMENTS_IN_STANDARD"), _listed(entries, "WEIGHT")
    if len(names) != len(weights):
        raise InputError(f"it lists {len(names)} elements and {len(weights)} weights")
    return {
        str(parse_group(name)): _number(weight, "WEIGHT")
        for name, weight in zip(names, weights, strict=True)
    }
