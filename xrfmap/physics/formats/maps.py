"""Read the parameter files of MAPS and XRF-Maps: `KEY: value` lines among free comments."""

import math
import re
from typing import Any

import xraylib

from xrfmap.errors import InputError
from xrfmap.physics import atoms, units
from xrfmap.physics.groups import SYMBOLS, Group, parse_group
from xrfmap.physics.model import Resolution
from xrfmap.physics.shapes import PAIR_ENERGY, sigma

PROGRAM = "MAPS"

# A key has no spaces, which tells it from a comment such as "detector material: 0= Germanium".
_ENTRY = re.compile(r"^[ \t]*([A-Za-z][\w\[\]]*)[ \t]*:(.*)$", re.MULTILINE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# The eV a pair in a peak's width, since XRF-Maps 1.9 and before it. No file says which it means.
_EPSILONS = (3.58, 2.96)
_LOWEST_TABULATED_KEV = 0.11
_PARTS = {"K": ("Ka", "Kb"), "L": ("L1", "L2", "L3"), "M": ("Ma1", "Ma2", "Mb", "Mg")}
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
# XRF-Maps also takes these keys as PyXRF spells them.
_ALIASES = {
    "E_OFFSET": "CAL_OFFSET_[E_OFFSET]",
    "E_LINEAR": "CAL_SLOPE_[E_LINEAR]",
    "E_QUADRATIC": "CAL_QUAD_[E_QUADRATIC]",
    "COMPTON_F_STEP": "COMPTON_STEP",
    "F_STEP_OFFSET": "STEP_OFFSET",
    "F_STEP_LINEAR": "STEP_LINEAR",
}
# Labels, amplifiers, and what only steers the refinement of the file itself.
_NO_PART_IN_THE_FIT = re.compile(
    r"VERSION|DATE|DETECTOR_ELEMENTS|IDENTIFYING_NAME.*|[UD]S_AMP_.*"
    r"|.*_(MIN|MAX|STEPSIZE|FITTING|AMPLITUDE|ESCAPE_ENABLE)"
)
_MEANINGS = {
    "CUSTOM_ELEMENT_REGION": "a model.yaml takes such a peak under `peaks`",
    "WIDTH_MULTIPLIER": "the length of one element's tail",
}


def recognises(text: str) -> bool:
    return bool({"ELEMENTS_TO_FIT", "CAL_SLOPE_[E_LINEAR]"} & _entries(text).keys())


def _entries(text: str) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for key, value in _ENTRY.findall(text):
        entries.setdefault(_ALIASES.get(key.upper(), key.upper()), []).append(value.strip())
    return entries


def _listed(entries: dict[str, list[str]], key: str) -> list[str]:
    words = (word.strip() for line in entries.get(key, []) for word in re.split("[,;]", line))
    return [word for word in words if word]


def _number(word: str, key: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise InputError(f"{key}: {word!r} is not a number") from None


def _nonzero(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word)) and abs(float(word)) > 1e-12


def _group(name: str) -> Group:
    """Parse a group as MAPS does: a bare symbol means the K lines, however heavy the element."""
    return parse_group(f"{name}_K" if name.isalpha() else name)


class _Values:
    """The file's numbers, and which of its keys nothing has asked for."""

    def __init__(self, entries: dict[str, list[str]]) -> None:
        self.entries = entries
        self.unread = dict.fromkeys(entries)

    def number(self, key: str, default: float | None = None) -> float:
        self.unread.pop(key, None)
        # MAPS reads from top to bottom, so the last of a repeated key counts.
        if word := self.entries.get(key, [""])[-1]:
            return _number(word, key)
        if default is None:
            raise InputError(f"the key {key} is required in a MAPS override file")
        return default

    def ignored(self) -> list[str]:
        """The unread keys that hold a number other than 0, so that a new key is not missed."""
        keys = [
            key
            for key in self.unread
            if not _NO_PART_IN_THE_FIT.fullmatch(key)
            and any(key in _MEANINGS or _nonzero(word) for word in _listed(self.entries, key))
        ]
        named = [f"{key} ({_MEANINGS[key]})" if key in _MEANINGS else key for key in keys]
        branching = [key for key in named if key.startswith("BRANCHING_")]
        together = f"{', '.join(branching)} (they adjust MAPS's table of lines, not xraylib's)"
        return [key for key in named if key not in branching] + [together] * bool(branching)


def translate(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    values = _Values(_entries(text))
    return [_keys(values, epsilon) for epsilon in _EPSILONS], values.ignored()


def _keys(values: _Values, epsilon: float) -> dict[str, Any]:
    entries, number = values.entries, values.number
    resolution = Resolution(
        noise=number("FWHM_OFFSET"), fano=number("FWHM_FANOPRIME") * epsilon / PAIR_ENERGY
    )
    beam = units.kev(number("COHERENT_SCT_ENERGY"))
    crystal = entries.get("DETECTOR_MATERIAL", ["1"])[-1].capitalize()
    if crystal not in ("Si", "Ge"):
        crystal = "Si" if number("DETECTOR_MATERIAL", 1) else "Ge"
    # XRF-Maps saves the amplitudes of the scatter peaks among the elements.
    names = [n for n in _listed(entries, "ELEMENTS_TO_FIT") if not n.upper().endswith("_AMPLITUDE")]
    groups = [_group(name) for name in names]
    step, adjust = _steps(values, groups, crystal, resolution, max(beam, 1))
    shape = {"step": step}
    if (gamma := number("GAMMA_OFFSET", 0)) and (tail := number("F_TAIL_OFFSET", 0)):
        # MAPS's tail widens with the peak, and ours does not: they agree at half the beam's energy.
        width = float(sigma(resolution, max(beam, 1) / 2))
        shape |= {"tail": abs(tail), "tail_slope": abs(gamma) * width}

    sheets = (("Be", "BE_WINDOW_THICKNESS"), ("Ge", "GE_DEAD_LAYER"))
    # In Au_L_K, K is potassium and L a shell.
    piled = [re.split(r"_(?![LMlm](?:_|$))", n) for n in _listed(entries, "ELEMENTS_WITH_PILEUP")]
    return {
        "calibration": {
            "offset": number("CAL_OFFSET_[E_OFFSET]"),
            "gain": number("CAL_SLOPE_[E_LINEAR]"),
            "quadratic": number("CAL_QUAD_[E_QUADRATIC]", 0),
        },
        "resolution": resolution,
        "incident_energy": beam,
        "range": (number("MIN_ENERGY_TO_FIT", 1), number("MAX_ENERGY_TO_FIT", beam + 1)),
        "lines": [str(group) for group in groups],
        "pileup": ["+".join(str(_group(name)) for name in pile) for pile in piled],
        "shape": shape,
        "adjust": adjust,
        "escape": number(f"{crystal.upper()}_ESCAPE_FACTOR", 0) or False,
        "compton": {ours: number(key) for ours, key in _COMPTON.items() if key in entries},
        "sensor": {
            "material": crystal,
            "thickness": number("DET_CHIP_THICKNESS", 0) * _CM_PER_MICRON or None,
        },
        "absorbers": [
            {"material": material, "thickness": number(key) * _CM_PER_MICRON}
            for material, key in sheets
            if material in ("Be", crystal) and number(key, 0)
        ],
        "background_width": number("SNIP_WIDTH", 0.5),
    }


def _steps(
    values: _Values, groups: list[Group], crystal: str, resolution: Resolution, beam: float
) -> tuple[float, dict[str, dict[str, float]]]:
    """The step's height at the beam's energy, and the factor on it for each part of each group."""
    offset, linear = values.number("STEP_OFFSET", 0), values.number("STEP_LINEAR", 0)
    z = SYMBOLS.index(crystal) + 1

    def height(energy: float, emitter: int) -> float:
        # MAPS divides the crystal's cross-section by the mass of the emitting atom, not its own.
        attenuation = xraylib.CS_Photo(z, energy) * xraylib.AtomicWeight(z)
        area = abs(offset + linear * energy) * attenuation / xraylib.AtomicWeight(emitter)
        return area * float(sigma(resolution, energy)) * math.sqrt(2 * math.pi) / energy

    if not (offset or linear) or not (step := height(min(beam, units.HIGHEST_KEV), z)):
        return 0.0, {}
    shown = [Group(group.symbol, part) for group in groups for part in _PARTS[group.shell]]
    energies = {part: atoms.main_energy(part) for part in shown if atoms.transitions(part)}
    return step, {
        str(part): {"step": float(f"{height(energy, part.z) / step:.4g}")}
        for part, energy in energies.items()
        if energy > _LOWEST_TABULATED_KEV
    }


def standard_contents(text: str) -> dict[str, float]:
    """The µg/cm² by line group that a maps_standardinfo.txt lists."""
    entries = _entries(text)
    if len(entries.get("ELEMENTS_IN_STANDARD", [])) != 1:
        raise InputError("expected one standard, with the keys ELEMENTS_IN_STANDARD and WEIGHT")
    names, weights = _listed(entries, "ELEMENTS_IN_STANDARD"), _listed(entries, "WEIGHT")
    if len(names) != len(weights):
        raise InputError(f"it lists {len(names)} elements and {len(weights)} weights")
    return {
        str(_group(name)): _number(weight, "WEIGHT")
        for name, weight in zip(names, weights, strict=True)
    }
